"""Fixed-size features for boxes [B, S, 4]. Every pooler returns [B * S, C, size, size]."""

import math
from collections.abc import Callable, Sequence

import torch
import torchvision
from torch import Tensor

from frcnn.ops.boxes import area, precise, without_autocast
from frcnn.ops.feature_table import FeatureTable, per_level
from frcnn.ops.weighted_rows import weighted_rows


def assign_levels(boxes: Tensor, strides: Sequence[int], canonical_size: float) -> Tensor:
    """[B, S] the map for each box: stride 16 at the canonical size, and so on by factors of 2."""
    # The 1e-6 keeps a box of exactly the canonical size from rounding down.
    log_stride = torch.floor(4 + torch.log2(area(boxes).sqrt() / canonical_size) + 1e-6)
    level = torch.zeros_like(log_stride, dtype=torch.int64)
    for finer, stride in zip(strides, strides[1:], strict=False):
        if stride > finer:
            level = level + (log_stride >= math.log2(stride))
    return level


def roi_align(
    table: FeatureTable, boxes: Tensor, level: Tensor, size: int, samples: int, aligned: bool
) -> Tensor:
    """RoIAlign as a weighted gather: a bin is the sum of (2 × samples)² rows of the table."""
    first, height, width = table.layout(level)
    on_map = boxes / per_level(table.strides, level)[..., None] - (0.5 if aligned else 0.0)
    y, y_weights = _axis_taps(on_map[..., 1::2], height, size, samples, aligned)
    x, x_weights = _axis_taps(on_map[..., 0::2], width, size, samples, aligned)

    down, across = (-1, size, 1, 2 * samples, 1), (-1, 1, size, 1, 2 * samples)
    index = (first + y * width).int().view(down) + x.int().view(across)
    weights = y_weights.view(down) * x_weights.view(across)
    taps = 4 * samples**2
    bins = weighted_rows(table.rows, index.view(-1, taps), weights.view(-1, taps))
    return bins.view(-1, size, size, table.channels).permute(0, 3, 1, 2)


def _axis_taps(
    span: Tensor, cells: Tensor, size: int, samples: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Along one axis, the two cells around each sample point and their bilinear weights."""
    start, length = span[..., :1], span[..., 1:] - span[..., :1]
    if not aligned:
        length = length.clamp(min=1)
    steps = torch.arange(size * samples, device=span.device, dtype=span.dtype) + 0.5
    point = start + steps * (length / (size * samples))
    weight = ((point >= -1) & (point <= cells)).to(span.dtype) / samples
    point = torch.minimum(point.clamp(min=0), (cells - 1).to(span.dtype))
    low = point.floor()
    index = torch.stack([low.long(), torch.minimum(low.long() + 1, cells - 1)], -1)
    weights = torch.stack([weight * (1 - (point - low)), weight * (point - low)], -1)
    return index.flatten(2), weights.flatten(2)


def roi_align_adaptive(
    table: FeatureTable, boxes: Tensor, level: Tensor, size: int, aligned: bool, levels: int
) -> Tensor:
    """RoIAlign with about one sample a cell, so a number of them that depends on the box."""

    def pool(features: Tensor, rois: Tensor, scale: float) -> Tensor:
        return torchvision.ops.roi_align(features, rois, [size, size], scale, 0, aligned)

    return _pool_each_level(pool, table, boxes, level, levels)


def roi_pool(table: FeatureTable, boxes: Tensor, level: Tensor, size: int, levels: int) -> Tensor:
    """The maximum over each bin's whole cells."""

    def pool(features: Tensor, rois: Tensor, scale: float) -> Tensor:
        return torchvision.ops.roi_pool(features, rois, [size, size], scale)

    return _pool_each_level(pool, table, boxes, level, levels)


def _pool_each_level(
    pool: Callable[[Tensor, Tensor, float], Tensor],
    table: FeatureTable,
    boxes: Tensor,
    level: Tensor,
    levels: int,
) -> Tensor:
    image = torch.arange(boxes.shape[0], device=boxes.device, dtype=boxes.dtype)
    image = image.view(-1, 1, 1).expand(-1, boxes.shape[1], 1)
    pooled = None
    with without_autocast(boxes):  # these kernels have no half types
        for number, features in enumerate(table.maps()[:levels]):
            # Boxes of other levels shrink to a point: shapes stay fixed, at little cost.
            here = (level == number)[..., None]
            rois = torch.cat([image, boxes * here], -1).flatten(0, 1)
            found = pool(precise(features), rois, 1 / table.strides[number])
            pooled = found if pooled is None else torch.where(here.view(-1, 1, 1, 1), found, pooled)
    assert pooled is not None
    return pooled.to(table.rows.dtype, memory_format=torch.channels_last)
