"""Splits whose pixels show where each object is."""

from dataclasses import replace

import numpy as np
from PIL import Image

from frcnn.annotations import Annotations

CLASSES = ("red", "green", "blue")


def labels_only(frames, counts=None, labels=None, crowd=None):
    """A split with no files. Object n lies in column n % 3 of its picture, with a margin."""
    counts = [1] * len(frames) if counts is None else counts
    rng = np.random.default_rng(0)
    columns = np.array([n % 3 for count in counts for n in range(count)], np.int64)
    heights, widths = np.repeat(frames, counts, 0).T
    left, top = rng.uniform(0.05, 0.3, (2, len(columns)))
    right, bottom = rng.uniform(0.6, 0.95, (2, len(columns)))
    left, right = ((columns + side) * widths / 3 for side in (left, right))
    boxes = np.stack([left, top * heights, right, bottom * heights], 1).round()
    return Annotations(
        name="train",
        classes=CLASSES,
        class_ids=(1, 2, 3),
        image_ids=tuple(range(len(frames))),
        files=tuple(f"{image}.png" for image in range(len(frames))),
        sizes=np.array(frames),
        offsets=np.cumsum([0, *counts]),
        boxes=boxes,
        labels=columns if labels is None else np.array(labels),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(1),
        crowd=np.zeros(len(boxes), bool) if crowd is None else np.array(crowd, bool),
        difficult=np.zeros(len(boxes), bool),
    )


def coloured_boxes(folder, frames, counts=None, suffix="png", **fields):
    """Black pictures, where each box is filled in the channel of its class."""
    split = labels_only(frames, counts, **fields)
    files = tuple(str(folder / f"{image}.{suffix}") for image in range(len(split)))
    for image, file in enumerate(files):
        pixels, rows = np.zeros((*frames[image], 3), np.uint8), split.rows(image)
        for box, label in zip(split.boxes[rows].astype(int), split.labels[rows], strict=True):
            pixels[box[1] : box[3], box[0] : box[2], label] = 255
        Image.fromarray(pixels).save(file, quality=95, subsampling=0)
    return replace(split, files=files)
