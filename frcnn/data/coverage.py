"""How well a model's anchors fit the objects, worked out without building the anchors."""

import math

import numpy as np
from numpy.typing import NDArray

from frcnn.config.model import InputConfig, ModelConfig

Floats = NDArray[np.float64]


def resize_factors(sizes: NDArray[np.int64], config: InputConfig) -> Floats:
    """[M] the factor by which each picture, given as (height, width), is resized."""
    return np.minimum(config.short_side / sizes.min(1), config.long_side / sizes.max(1))


def best_anchor_iou(boxes: Floats, sizes: NDArray[np.int64], config: ModelConfig) -> Floats:
    """[M] the best IoU of each box with any anchor that training may label, after resizing.

    `sizes` [M, 2] is the height and width of each box's picture. Of the anchors of one shape, the
    one whose centre is nearest overlaps most, so only that one is tried.
    """
    scale = resize_factors(sizes, config.input)
    frame = np.maximum((sizes.T[::-1] * scale).round(), 1)  # [2, M] width and height
    low, high = ((corner * scale).clip(0, frame) for corner in (boxes.T[:2], boxes.T[2:]))
    area, centre = (high - low).clip(0).prod(0), (low + high) / 2
    as_torchvision = config.anchors.grid == "torchvision"
    offset, margin = 0.0 if as_torchvision else 0.5, config.rpn.border_margin
    best = np.zeros(len(boxes))
    for stride, level in zip(config.strides, config.anchors.sizes, strict=True):
        nearest = (centre / stride - offset).round()
        last_on_picture = np.ceil(frame / stride - offset) - 1
        for size, ratio in ((size, ratio) for size in level for ratio in config.anchors.ratios):
            half = np.array([[size / math.sqrt(ratio)], [size * math.sqrt(ratio)]]) / 2
            half = half.round() if as_torchvision else half
            first, last = np.zeros((2, 1)), last_on_picture
            if margin is not None:
                first = np.maximum(first, np.ceil((half - margin) / stride - offset))
                last = np.minimum(last, np.floor((frame + margin - half) / stride - offset))
            middle = (nearest.clip(first, last) + offset) * stride
            sides = np.minimum(high, middle + half) - np.maximum(low, middle - half)
            shared = (sides.clip(0) * (first <= last)).prod(0)
            best = np.maximum(best, shared / (area + 4 * half.prod() - shared))
    return best
