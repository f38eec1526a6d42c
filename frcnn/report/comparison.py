"""Runs side by side: their figures, their settings, and whether a difference is real."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from frcnn.config.section import Tree, flatten
from frcnn.errors import UserError
from frcnn.files import write_atomically
from frcnn.metrics.bootstrap import interval
from frcnn.report.evaluation import ANALYSIS_FILE, METRICS_FILE
from frcnn.report.page import write_page
from frcnn.report.terminal import print_table, say

COMPARISON_FILE = "comparison.json"
FIGURES = ("AP", "AP50", "AP75", "AR100", "mAP")
NOT_RECORDED = "(not recorded)"  # an evaluation knows nothing of training
_BACKBONES_OWN = ("model.input.mean", "model.input.std")  # null in a run, numbers in its model file


@dataclass(frozen=True)
class Run:
    folder: Path
    figures: dict[str, float | None]
    class_ap: dict[str, float | None]
    settings: Tree
    fingerprint: str
    resampled: dict[str, list[float]]


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Each folder that holds an evaluation, or else the folders inside it, as after a sweep."""
    runs = []
    for folder in folders:
        if (folder / METRICS_FILE).is_file():
            runs.append(folder)
            continue
        inside = sorted((file.parent for file in folder.glob(f"*/{METRICS_FILE}")), key=_naturally)
        if not inside:
            raise UserError(f"{folder} holds no {METRICS_FILE}. Give a finished run or sweep.")
        for unfinished in {file.parent for file in folder.glob("*/config.yaml")} - set(inside):
            say(f"{unfinished} is not finished, and is left out.")
        runs += inside
    if len(runs) < 2:
        raise UserError("Comparing takes two runs or more: runs=[A,B], or a sweep's folder.")
    return runs


def compare(folders: Sequence[Path]) -> dict[str, Any]:
    """Every run against the first. Runs scored on other objects get no difference."""
    runs = [_read_run(folder) for folder in find_runs(folders)]
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output")
    settings = {key: [run.settings.get(key, NOT_RECORDED) for run in runs] for key in keys}
    classes = dict.fromkeys(name for run in runs for name in run.class_ap)
    class_ap = {name: [run.class_ap.get(name) for run in runs] for name in classes}
    return {
        "runs": [
            {
                "name": name,
                "folder": str(run.folder),
                "figures": run.figures,
                "differences": _differences(run, runs[0]),
            }
            for name, run in zip(_short_names([run.folder for run in runs]), runs, strict=True)
        ],
        "settings": {
            key: values
            for key, values in settings.items()
            if len({repr(run.settings[key]) for run in runs if key in run.settings}) > 1
        },
        "class_AP": dict(sorted(class_ap.items(), key=lambda item: -_spread(item[1]))),
    }


def write_comparison(output: Path, comparison: dict[str, Any]) -> None:
    runs, rows = comparison["runs"], []
    for run in runs:
        rows.append([run["name"], *(run["figures"][key] for key in FIGURES[:2])])
        if run is runs[0] or not run["differences"]:
            rows[-1] += [None, None, "baseline" if run is runs[0] else "scored on other data"]
        else:
            change = run["differences"]["AP"]
            bounds = "{:+.3f} to {:+.3f}".format(*change["interval"])
            rows[-1] += [f"{change['value']:+.3f}", bounds, change["verdict"]]
    print_table("Runs", ["run", *FIGURES[:2], "AP change", "95% interval", "verdict"], rows)
    if settings := comparison["settings"]:
        typed = [[key, *map(_typed, values)] for key, values in settings.items()]
        print_table("Settings that differ", ["key", *(run["name"] for run in runs)], typed)

    output.mkdir(parents=True, exist_ok=True)
    write_page(
        output / "report.html", "comparison.html", title="Comparison", typed=_typed, **comparison
    )
    write_atomically(output / COMPARISON_FILE, json.dumps(comparison, indent=1, default=str))
    say(f"\nReport: {output / 'report.html'}")


def _read_run(folder: Path) -> Run:
    try:
        metrics, analysis = (
            json.loads((folder / name).read_bytes()) for name in (METRICS_FILE, ANALYSIS_FILE)
        )
        config = folder / "config.yaml"
        settings = flatten(yaml.safe_load(config.read_bytes())) if config.is_file() else {}
        settings |= flatten(analysis["model"] or {}, "model.") | {"split": analysis["split"]}
        return Run(
            folder,
            {key: (metrics["coco"] | metrics["voc"])[key] for key in FIGURES},
            {name: figures["AP"] for name, figures in metrics["per_class"].items()},
            {key: value for key, value in settings.items() if value or key not in _BACKBONES_OWN},
            analysis["fingerprint"],
            analysis["resampled"],
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the run in {folder} ({error}). Evaluate it again.") from error


def _differences(run: Run, baseline: Run) -> dict[str, dict[str, Any]]:
    """Both runs were scored on the same draws of pictures, so what they share cancels."""
    differences = {}
    for key in FIGURES if run.fingerprint == baseline.fingerprint else ():
        ours, theirs = run.figures[key], baseline.figures[key]
        if ours is not None and theirs is not None:
            draws = np.subtract(run.resampled[key], baseline.resampled[key])
            low, high = interval(ours - theirs, draws, lowest=-1)
            verdict = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
            differences[key] = {"value": ours - theirs, "interval": (low, high), "verdict": verdict}
    return differences


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Each path without the leading folders that all of them share."""
    shared = len(os.path.commonprefix([folder.parts[:-1] for folder in folders]))
    return [str(Path(*folder.parts[shared:])) for folder in folders]


def _spread(figures: Sequence[float | None]) -> float:
    defined = [figure for figure in figures if figure is not None]
    return max(defined) - min(defined) if defined else -1


def _typed(value: object) -> str:
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    )


def _naturally(path: Path) -> str:
    """Sorts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)
