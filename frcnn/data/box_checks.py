"""What can be wrong with boxes. Each problem names the label file and the picture."""

import os
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from frcnn.annotations import Annotations
from frcnn.data.limits import MAX_OBJECTS
from frcnn.data.problems import Problem, counted, error, warning

EDGE_SLACK = 0.5  # pixels; rounding in labelling tools overhangs by less


def box_errors(split: Annotations, label_files: Mapping[str, str]) -> Iterator[Problem]:
    """Faults that need no picture to see, and that make labels unusable."""
    boxes = split.boxes
    finite = np.all(np.abs(boxes) < np.finfo(np.float32).max, axis=1)
    inverted = finite & (boxes[:, 2:] < boxes[:, :2]).any(1)
    for rows, fault in (
        (~finite, "coordinates that are not finite"),
        (inverted, "inverted corners (a negative width or height)"),
    ):
        for file, boxes_in in _by_picture(split, rows, label_files):
            yield error(file, f"{boxes_in} with {fault}; correct the labels.")
    for image in np.flatnonzero(np.diff(split.offsets) > MAX_OBJECTS):
        file = split.files[image]
        message = f"{os.path.basename(file)} is over the limit of {MAX_OBJECTS:,} objects."
        yield error(label_files[file], message)


def normalised_errors(split: Annotations, label_files: Mapping[str, str]) -> Iterator[Problem]:
    """Label files whose boxes should be in pixels, but hold no number above 1."""
    corner, end = split.boxes[:, :2], split.boxes[:, 2:]
    with np.errstate(invalid="ignore"):
        small = ((corner <= 1) & (end - corner <= 1 + 1e-9) & (end >= corner)).all(1)
    if not small.any():
        return
    image = split.image_index
    # Unless all are so, whole numbers are more likely a stray click in the corner.
    suspect = small if small.all() else small & (end % 1 != 0).any(1)
    files, in_pixels = (
        {label_files[split.files[i]] for i in np.unique(image[rows])} for rows in (suspect, ~small)
    )
    for file in sorted(files - in_pixels):
        yield error(file, "all coordinates are at most 1, so they look normalised; give pixels.")


def box_warnings(split: Annotations, label_files: Mapping[str, str]) -> Iterator[Problem]:
    """Boxes that training clips or leaves out, or that look like slips."""
    boxes, frames = split.boxes, split.sizes[split.image_index][:, ::-1]
    known = frames.max(1, initial=0) > 1  # else the picture is needed to tell
    limits = np.where(known[:, None], frames, np.inf)
    sound = np.isfinite(boxes).all(1) & (boxes[:, 2:] >= boxes[:, :2]).all(1)
    with np.errstate(invalid="ignore"):
        sides = boxes[:, 2:].clip(0, limits) - boxes[:, :2].clip(0, limits)
    empty = sound & (sides <= 0).any(1)
    kept = sound & ~empty
    past = ((boxes[:, :2] < -EDGE_SLACK) | (boxes[:, 2:] > limits + EDGE_SLACK)).any(1)
    for rows, fault in (
        (empty, "with no area inside the picture, left out of training"),
        (kept & past, "past the edge of the picture, clipped for training"),
        (kept & known & (sides <= 1).all(1), "of one pixel or less, probably a stray click"),
        (kept & _repeats(split), "repeating an earlier one exactly"),
    ):
        for file, boxes_in in _by_picture(split, rows, label_files):
            yield warning(file, f"{boxes_in} {fault}.")


def trainable_boxes(split: Annotations) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """The clipped boxes of objects that have an area, each with its picture's size."""
    sizes = split.sizes[split.image_index]
    boxes = split.boxes.clip(0, sizes[:, [1, 0, 1, 0]])
    sound = (boxes[:, 2:] > boxes[:, :2]).all(1) & (sizes > 1).any(1) & ~split.ignore
    return boxes[sound], sizes[sound]


def _repeats(split: Annotations) -> NDArray[np.bool_]:
    rows = np.column_stack([split.image_index, split.labels, split.boxes])
    _, first = np.unique(rows.view(f"V{6 * rows.itemsize}"), return_index=True)
    return np.bincount(first, minlength=len(rows)) == 0


def _by_picture(
    split: Annotations, rows: NDArray[np.bool_], label_files: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """The label file of each picture with such rows, and the start of a message."""
    for image, count in zip(*np.unique(split.image_index[rows], return_counts=True), strict=True):
        file = split.files[image]
        yield label_files[file], f"{os.path.basename(file)} has {counted(int(count), 'box')}"
