"""The report's tables and charts, as plain values for its template."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from frcnn.metrics.matching import Matching
from frcnn.metrics.mistakes import NOTHING, Mistakes
from frcnn.metrics.overlaps import Flags
from frcnn.metrics.precision import Outcomes, counts_at_hits, precision_envelope
from frcnn.metrics.scoring import Metrics

Curve = Sequence[tuple[int, float]]
_RECALLS = np.linspace(0, 1, 51)
_MOST_CONFUSED = 12
_OTHERS = -2


def class_rows(
    matching: Matching, metrics: Metrics, thresholds: Sequence[float]
) -> list[dict[str, Any]]:
    """The classes that have objects, the weakest first, with PR curves at IoU 0.5 and 0.75."""
    rows = []
    for label in np.flatnonzero(matching.object_counts[0]).tolist():
        name, objects = matching.annotations.classes[label], int(matching.object_counts[0, label])
        outcomes = matching.outcomes[0, ::5, matching.class_rows[label]]
        curves = np.array([_precisions(ranked, objects) for ranked in outcomes])
        extras = {"name": name, "objects": objects, "threshold": thresholds[label]}
        rows.append(metrics["per_class"][name] | extras | {"curves": curves})
    return sorted(rows, key=lambda row: row["AP"])


def pr_curves(classes: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    """At IoU 0.5, from `class_rows`: the mean of all classes, and the five weakest."""
    curves = {row["name"]: row["curves"][0] for row in classes[:5]}
    if len(classes) > 1:
        mean = np.mean([row["curves"][0] for row in classes], axis=0)
        curves = {f"mean of {len(classes)} classes": mean} | curves
    return {name: np.column_stack([_RECALLS, curve]) for name, curve in curves.items()}


def confusion_table(mistakes: Mistakes, shown: Flags) -> dict[str, Any]:
    """Rows are labels and columns detections. Of many classes, the most confused stand alone."""
    cells, names = mistakes.confusion(shown), mistakes.matching.annotations.classes
    trouble: dict[int, tuple[int, int]] = {}
    for cell, count in cells.items():
        for label in set(cell) - {NOTHING}:
            swaps, total = trouble.get(label, (0, 0))
            trouble[label] = (
                swaps + count * (NOTHING not in cell and cell[0] != cell[1]),
                total + count,
            )
    kept = sorted(sorted(trouble, key=trouble.__getitem__, reverse=True)[:_MOST_CONFUSED])
    merged: Counter[tuple[int, ...]] = Counter()
    for cell, count in cells.items():
        merged[tuple(label if label in (*kept, NOTHING) else _OTHERS for label in cell)] += count
    axis = {label: names[label] for label in kept}
    axis |= {_OTHERS: "other classes"} if len(trouble) > len(kept) else {}
    labels = [*axis, NOTHING]
    return {
        "merged": len(kept) if _OTHERS in axis else None,
        "names": list(axis.values()),
        "counts": [[merged[true, given] for given in labels] for true in labels],
    }


def training_charts(curves: Mapping[str, Curve]) -> dict[str, dict[str, Curve]]:
    """Curves that share a scale share a chart."""
    charts: dict[str, dict[str, Curve]] = {}
    for tag, points in curves.items():
        group, _, name = tag.partition("/")
        if group == "val":
            group = "Validation loss" if "loss" in name else "Validation"
        if points:
            charts.setdefault("Training loss" if group == "loss" else group, {})[name or tag] = (
                points
            )
    return charts


def _precisions(outcomes: Outcomes, objects: int) -> np.ndarray:
    true, counted = counts_at_hits(outcomes)
    envelope = np.append(precision_envelope(true, counted), 0)
    return envelope[np.searchsorted(true / objects, _RECALLS)]
