"""All that an evaluation leaves behind: the tables, `metrics.json` and the report."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.annotations import Annotations, Results
from frcnn.config.model import ModelConfig
from frcnn.config.run import Scorer
from frcnn.config.section import to_flat
from frcnn.files import write_atomically
from frcnn.metrics.bootstrap import fingerprint, interval, resample
from frcnn.metrics.funnel import Trace, summarise_funnel
from frcnn.metrics.matching import COCO_CAP, Matching
from frcnn.metrics.mistakes import Mistakes
from frcnn.metrics.results_file import write_results
from frcnn.metrics.scoring import Metrics, proposal_recall, summarise
from frcnn.metrics.thresholds import best_thresholds
from frcnn.report import galleries, sections
from frcnn.report.page import write_page
from frcnn.report.terminal import plain, print_table, say

METRICS_FILE, ANALYSIS_FILE = "metrics.json", "analysis.json"
_CLASS_COLUMNS = ("AP", "AP50", "AP75", "AR100", "mAP07", "mAP")


def write_evaluation(
    output: Path,
    annotations: Annotations,
    results: Results,
    *,
    proposals: Results | None = None,
    trace: Trace | None = None,
    model_config: ModelConfig | None = None,
    curves: Mapping[str, Sequence[tuple[int, float]]] | None = None,
    title: str = "Evaluation",
    scorer: Scorer = "fast",
) -> Metrics:
    """Print the figures and write the files. `metrics.json` comes last, and marks the end.

    The funnel needs both `trace` and `model_config`. `curves` are training curves, by tag.
    """
    matching = Matching.of(annotations, results)
    mistakes, resampled = Mistakes.of(matching), resample(matching)
    metrics = summarise(matching, scorer)
    figures = metrics["coco"] | metrics["voc"]
    metrics["intervals"] = {
        key: None if figures[key] is None else interval(figures[key], draws)
        for key, draws in resampled.items()
    }
    if proposals is not None:
        metrics["proposals"] = proposal_recall(annotations, proposals)
    analysis: dict[str, Any] = {
        "split": annotations.name,
        "errors": mistakes.costs(),
        "funnel": trace and model_config and summarise_funnel(matching, trace, model_config),
        "model": model_config and to_flat(model_config),
        "fingerprint": fingerprint(annotations),
        "resampled": {key: draws.tolist() for key, draws in resampled.items()},
    }
    _print_figures(matching, metrics, analysis)

    output.mkdir(parents=True, exist_ok=True)
    write_results(output / "detections.json", annotations, results)
    _write_report(output / "report.html", mistakes, metrics, analysis, curves or {}, title)
    for name, content in ((ANALYSIS_FILE, analysis), (METRICS_FILE, metrics)):
        write_atomically(output / name, json.dumps(content, indent=1, ensure_ascii=False) + "\n")
    say(f"Report: {output / 'report.html'}")
    return metrics


def _write_report(
    path: Path,
    mistakes: Mistakes,
    metrics: Metrics,
    analysis: Mapping[str, Any],
    curves: Mapping[str, Sequence[tuple[int, float]]],
    title: str,
) -> None:
    matching = mistakes.matching
    thresholds = best_thresholds(matching)
    shown = matching.results.scores >= np.take(thresholds, matching.results.labels)
    classes = sections.class_rows(matching, metrics, thresholds)
    write_page(
        path,
        "evaluation.html",
        title=title,
        metrics=metrics,
        analysis=analysis,
        objects=int(matching.object_counts[0].sum()),
        detections=len(shown),
        classes=classes,
        pr_curves=sections.pr_curves(classes),
        confusion=sections.confusion_table(mistakes, shown),
        training=sections.training_charts(curves),
        worst=galleries.worst_pictures(mistakes, shown),
        unexplained=galleries.unexplained_detections(mistakes, shown),
    )


def _print_figures(matching: Matching, metrics: Metrics, analysis: Mapping[str, Any]) -> None:
    objects = matching.object_counts[0].tolist()
    rows = [
        [name, count, *(figures[key] for key in _CLASS_COLUMNS)]
        for (name, figures), count in zip(metrics["per_class"].items(), objects, strict=True)
        if count
    ]
    overall = metrics["coco"] | metrics["voc"]
    rows.append(["all classes", sum(objects), *(overall[key] for key in _CLASS_COLUMNS)])
    title = f"{analysis['split']}: {metrics['images']:,} images"
    print_table(title, ["class", "objects", *_CLASS_COLUMNS], rows)
    print_table("COCO", list(metrics["coco"]), [list(metrics["coco"].values())])
    say("")
    if metrics["max_detections"] != COCO_CAP:
        cap = metrics["max_detections"]
        say(f"Up to {cap} detections an image count, not COCO's 100: an image has more objects.")
    if bounds := metrics["intervals"]["AP"]:
        say("AP's 95% interval: {:.3f} to {:.3f}".format(*bounds))
    if recalls := metrics.get("proposals"):
        say("Proposals: " + ", ".join(f"{key} {plain(value)}" for key, value in recalls.items()))
    if funnel := analysis["funnel"]:
        name, stage = max(funnel["stages"].items(), key=lambda item: item[1]["lost"])
        if stage["lost"]:
            say(f"The funnel loses most at {name}: {stage['lost']:,} of {sum(objects):,} objects.")
        if stage["overrides"]:
            command = "evaluating" if stage["recovers"] else "training"
            say(f"Try {command} with: {shlex.join(stage['overrides'])}")
