"""Cutting a large picture into overlapping windows, and joining what is found in them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.errors import UserError

SAME_OBJECT_IOU = 0.5
FRAGMENT_SHARE = 0.8  # of a box, within a larger one
EDGE_SHARE = 0.01  # a box this near a window's edge, as a share of a tile, is cut by it


class Found(NamedTuple):
    """Detections on one picture or window, with no padding."""

    boxes: NDArray[np.float32]  # [D, 4]
    scores: NDArray[np.float32]  # [D]
    labels: NDArray[np.int64]  # [D]

    def where(self, rows: NDArray) -> "Found":
        return Found(self.boxes[rows], self.scores[rows], self.labels[rows])


@dataclass(frozen=True)
class Tiling:
    side: int | None = None  # of a tile, in the picture's own pixels; None: no tiles
    overlap: float = 0.2  # the least share of that side that neighbours have in common

    def __post_init__(self) -> None:
        if self.side is not None and not (isinstance(self.side, Integral) and self.side >= 32):
            raise UserError(f"tile={self.side} is not valid. Give a side of 32 pixels or more.")
        if not 0 < self.overlap <= 0.75:
            raise UserError(f"tile_overlap={self.overlap} must be above 0 and at most 0.75.")

    def windows(self, height: int, width: int) -> NDArray[np.int64]:
        """[W, 4] xyxy windows: the whole picture, for large objects, and then any tiles."""
        windows, side = [(0, 0, width, height)], self.side
        if side is not None and max(height, width) > side:
            step = side - math.ceil(side * self.overlap)
            windows += [
                (left, top, min(left + side, width), min(top + side, height))
                for top in _starts(height - side, step)
                for left in _starts(width - side, step)
            ]
        return np.array(windows, dtype=np.int64)

    def join(self, found: Sequence[Found], windows: NDArray[np.int64]) -> Found:
        """One list from each window's detections, which are in that window's own pixels."""
        overview, *tiles = found
        if self.side is None or not tiles:
            return overview
        # A small object is whole in some tile, and far sharper there than in the shrunken picture.
        sides = overview.boxes[:, 2:] - overview.boxes[:, :2]
        found = [overview.where(sides.max(1) > self.side * self.overlap), *tiles]
        frames = np.repeat(windows, [len(part.scores) for part in found], 0).astype(np.float32)
        boxes, scores, labels = map(np.concatenate, zip(*found, strict=True))
        boxes += frames[:, [0, 1, 0, 1]]
        at_edge = np.abs(boxes - frames) <= EDGE_SHARE * self.side
        return _merge(Found(boxes, scores, labels), frames, at_edge & (frames != windows[0]))


def _starts(room: int, step: int) -> list[int]:
    """Evenly spread from 0 to `room`, so that the last tile is as large as the rest."""
    room = max(room, 0)
    return np.linspace(0, room, math.ceil(room / step) + 1).round().astype(int).tolist()


def _merge(found: Found, frames: NDArray[np.float32], cut_sides: NDArray[np.bool_]) -> Found:
    """One detection an object, with its best score. `frames` [D, 4] are their windows.

    An object that some window saw whole keeps that box. One that every window cut gets the box
    around its parts. A cut object can look like another class, so a box with a side that no window
    saw the end of is dropped if it lies within a larger detection.
    """
    boxes, scores, labels = found
    cut = np.asarray(cut_sides.any(1))
    leaders, doubtful, free = [], [], np.ones(len(scores), dtype=bool)
    for leader in np.lexsort((-scores, cut)):
        if not free[leader]:
            continue
        parts, free[leader] = [leader], False
        for part in parts:  # it grows: a part leads on to those in further tiles
            same = _same_object(part, free & (labels == labels[part]), boxes, frames)
            free[same] = False
            scores[leader] = scores[same].max(initial=scores[leader])
            if cut[leader]:
                parts.extend(same)
        boxes[leader] = [*boxes[parts, :2].min(0), *boxes[parts, 2:].max(0)]
        leaders.append(leader)
        if cut_sides[parts].all(0).any():
            doubtful.append(leader)
    kept = np.array(leaders, dtype=np.int64)
    fragments = [one for one in doubtful if _is_within_larger(boxes[one], boxes[kept])]
    kept = kept[~np.isin(kept, fragments)]
    return found.where(kept[np.argsort(-scores[kept], kind="stable")])


def _same_object(one: int, others: NDArray[np.bool_], boxes: NDArray, frames: NDArray) -> NDArray:
    """Which `others`, from other windows, agree with box `one` where both windows look."""
    near = np.flatnonzero(others & (boxes[:, 0] < boxes[one, 2]) & (boxes[:, 2] > boxes[one, 0]))
    near = near[(frames[near] != frames[one]).any(1)]
    ours, theirs = _common(boxes[one], frames[near]), _common(boxes[near], frames[one])
    both = _area(_common(ours, theirs))
    return near[both > SAME_OBJECT_IOU * (_area(ours) + _area(theirs) - both)]


def _is_within_larger(box: NDArray, others: NDArray) -> bool:
    larger = others[_area(others) > _area(box)]
    return bool((_area(_common(box, larger)) > FRAGMENT_SHARE * _area(box)).any())


def _common(a: NDArray, b: NDArray) -> NDArray:
    return np.concatenate([np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:]], -1)


def _area(boxes: NDArray) -> NDArray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)
