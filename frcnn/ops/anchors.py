"""Anchor boxes. Their order is row, column, ratio, size."""

from collections.abc import Sequence

import torch
from torch import Tensor


def cell_anchors(sizes: Sequence[float], ratios: Sequence[float]) -> Tensor:
    """[A, 4] boxes of area size² and height / width = ratio, centred on the origin."""
    stretch = torch.tensor(ratios).sqrt()[:, None]
    size = torch.tensor(sizes, dtype=stretch.dtype)
    half = torch.stack([1 / stretch * size, stretch * size], -1).view(-1, 2) / 2
    return torch.cat([-half, half], 1)


def grid_anchors(
    cell: Tensor, map_size: Sequence[int], strides: Sequence[int], offset: float
) -> Tensor:
    """[H * W * A, 4] copies of `cell`, centred `offset` of the way into each feature cell."""
    ys, xs = (
        (torch.arange(cells, device=cell.device, dtype=cell.dtype) + offset) * stride
        for cells, stride in zip(map_size, strides, strict=True)
    )
    y, x = torch.meshgrid(ys, xs, indexing="ij")
    return (torch.stack([x, y, x, y], -1).view(-1, 1, 4) + cell).view(-1, 4)


def inside_image(anchors: Tensor, sizes: Tensor, margin: float) -> Tensor:
    """[B, N] anchors that cross the border of their own picture by at most `margin`."""
    left, top, right, bottom = anchors.unbind(1)
    height, width = sizes[:, :1], sizes[:, 1:]
    starts_inside = (left >= -margin) & (top >= -margin)
    return starts_inside & (right <= width + margin) & (bottom <= height + margin)
