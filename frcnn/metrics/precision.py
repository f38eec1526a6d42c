"""Average precision of one class's ranked detections, for COCO and VOC alike."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from frcnn.metrics.overlaps import Floats, Ints

Outcomes = NDArray[np.int8]
FALSE, TRUE, IGNORED = 0, 1, 2

# These very floats, rounding errors included, are behind the published figures.
COCO_RECALLS = np.linspace(0, 1, 101)
VOC07_RECALLS = np.arange(0, 1.1, 0.1)


def counts_at_hits(outcomes: Outcomes) -> tuple[Ints, Ints]:
    """How many true detections, and how many in all, have been counted at each true one."""
    hits = np.flatnonzero(outcomes[outcomes != IGNORED])
    return np.arange(1, len(hits) + 1), hits + 1


def precision_envelope(true: NDArray, counted: NDArray) -> Floats:
    """At each true detection, along the first axis: the best precision from there on."""
    return np.maximum.accumulate((true / np.maximum(counted, 1))[::-1], axis=0)[::-1]


def area_under_curve(
    true: NDArray, counted: NDArray, objects: ArrayLike, recalls: Floats | None
) -> Floats:
    """The envelope's mean at `recalls`, or its whole area for None. NaN without objects.

    Further axes of the counts, matched by those of `objects`, are separate curves.
    """
    reached = true / np.maximum(objects, 1)
    if recalls is not None:
        reached = np.searchsorted(recalls, reached, side="right") / len(recalls)
    area = (np.diff(reached, axis=0, prepend=0) * precision_envelope(true, counted)).sum(axis=0)
    return np.where(objects, area.clip(0, 1).round(14), np.nan)


def average_precision(outcomes: Outcomes, objects: int, recalls: Floats | None) -> float:
    if not objects:
        return np.nan
    return float(area_under_curve(*counts_at_hits(outcomes), objects, recalls))


def defined_mean(values: ArrayLike) -> float | None:
    """The mean of the values that are not NaN, if there are any."""
    figures = np.asarray(values, dtype=np.float64)
    defined = figures[~np.isnan(figures)]
    return float(defined.mean()) if defined.size else None
