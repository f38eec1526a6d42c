"""Which boxes touch which, over a whole split, without an IoU matrix for each image."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.annotations import Annotations, Results

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

LEAST_IOU = 0.1  # below this, a detection has nothing to do with an object
_PAIRS_AT_ONCE = 1 << 16  # small enough to stay in cache


class Pairs(NamedTuple):
    """Detections and objects of one image that overlap, whatever their classes."""

    detection: Ints
    object: Ints
    iou: Floats
    overlap: Floats  # COCO's measure: the IoU, or for a crowd the share of the detection inside it

    def where(self, chosen: Flags | Ints) -> "Pairs":
        return Pairs._make(column[chosen] for column in self)


def to_xywh(boxes: NDArray[np.floating]) -> Floats:
    """Corners, widths and heights, as a COCO file would give them.

    (x + w) - x is not always w, and that last digit decides an IoU of exactly 0.5. So a short
    decimal that leads to the same corner is preferred.
    """
    corners = boxes.astype(np.float64, copy=False)
    sides = corners[:, 2:] - corners[:, :2]
    short = sides.round(6)
    sides = np.where(corners[:, :2] + short == corners[:, 2:], short, sides)
    return np.hstack([corners[:, :2], sides])


def box_areas(boxes: NDArray[np.floating]) -> Floats:
    width, height = to_xywh(boxes).T[2:]
    return width * height


def find_pairs(annotations: Annotations, results: Results, least: float = LEAST_IOU) -> Pairs:
    """Every pair whose overlap is at least `least`, in no particular order."""
    found = np.ascontiguousarray(results.boxes.T, dtype=np.float64)
    truth = np.ascontiguousarray(annotations.boxes.T)
    found_areas, true_areas = box_areas(results.boxes), box_areas(annotations.boxes)
    # All images side by side on one axis, so that one sweep serves them all.
    width = truth[2].max(initial=0) + 1
    found_spans = found[::2].clip(0, width - 1) + results.image_index * width
    true_spans = truth[::2].clip(0, width - 1) + annotations.image_index * width

    parts = [Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), np.empty(0))]
    for d, o in _touching(found_spans, true_spans):
        tall = np.minimum(found[3][d], truth[3][o]) - np.maximum(found[1][d], truth[1][o])
        level = np.flatnonzero(tall > 0)
        d, o, tall = d[level], o[level], tall[level]
        wide = np.minimum(found[2][d], truth[2][o]) - np.maximum(found[0][d], truth[0][o])
        shared = wide.clip(0) * tall
        with np.errstate(invalid="ignore"):  # boxes with no area give NaN, which is not kept
            iou = shared / (found_areas[d] + true_areas[o] - shared)
            overlap = np.where(annotations.crowd[o], shared / found_areas[d], iou)
        parts.append(Pairs(d, o, iou, overlap).where(np.flatnonzero(overlap >= least)))
    return Pairs._make(np.concatenate(column) for column in zip(*parts, strict=True))


def best_pairs(pairs: Pairs) -> Pairs:
    """Each detection's pair of highest IoU; of equals, the first object."""
    order = np.lexsort((pairs.object, -pairs.iou, pairs.detection))
    return pairs.where(order[run_starts(pairs.detection[order])])


def run_starts(values: Ints) -> Ints:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.diff(values, prepend=-1))


def ranks_within(groups: Ints) -> Ints:
    """How many earlier elements belong to the same group."""
    order = np.argsort(groups, kind="stable")
    starts = run_starts(groups[order])
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.repeat(starts, np.diff(starts, append=len(order)))
    return ranks


def _touching(first: Floats, second: Floats) -> Iterator[tuple[Ints, Ints]]:
    """Indices of the [2, n] intervals that meet: one of the two starts inside the other."""
    yield from _starting_inside(first, second[0])
    later = np.stack([np.nextafter(second[0], np.inf), second[1]])  # equal starts are done
    for outer, inner in _starting_inside(later, first[0]):
        yield inner, outer


def _starting_inside(spans: Floats, points: Floats) -> Iterator[tuple[Ints, Ints]]:
    """Indices of each interval and each point in it, a bounded number at a time."""
    order, by_start = np.argsort(points), np.argsort(spans[0])
    first = np.searchsorted(points[order], spans[0][by_start], side="left")
    counts = (np.searchsorted(points[order], spans[1][by_start], side="right") - first).clip(0)
    batches = run_starts(counts.cumsum() // _PAIRS_AT_ONCE)
    for rows in np.split(np.arange(len(counts)), batches[1:]):
        sizes = counts[rows]
        positions = np.arange(sizes.sum()) + np.repeat(first[rows] - sizes.cumsum() + sizes, sizes)
        yield np.repeat(by_start[rows], sizes), order[positions]
