"""Geometry of xyxy boxes. Leading dimensions broadcast."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def precise(values: Tensor) -> Tensor:
    """At least float32: half precision moves a box at x = 1200 by several pixels."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def without_autocast(like: Tensor) -> AbstractContextManager:
    """Within this, operators on `like`'s device keep the type of their inputs."""
    if like.is_meta or not torch.is_autocast_enabled(like.device.type):
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def sides(boxes: Tensor) -> Tensor:
    """[..., 2] width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def centres(boxes: Tensor) -> Tensor:
    return boxes[..., :2] + 0.5 * sides(boxes)


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def intersection(a: Tensor, b: Tensor) -> Tensor:
    width = torch.minimum(a[..., 2], b[..., 2]).sub_(torch.maximum(a[..., 0], b[..., 0]))
    height = torch.minimum(a[..., 3], b[..., 3]).sub_(torch.maximum(a[..., 1], b[..., 1]))
    return width.relu_() * height.relu_()


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union. One box of each pair must have an area."""
    shared = intersection(a, b)
    return shared / (area(a) + area(b)).sub_(shared)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip boxes [B, ..., 4] to their own picture, of height and width `sizes` [B, 2]."""
    limits = sizes.flip(1).repeat(1, 2).to(boxes.dtype)
    return torch.minimum(boxes.clamp(min=0), limits.view(-1, *[1] * (boxes.dim() - 2), 4))


def mirror(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Flip boxes [B, ..., 4] left to right within their own picture."""
    width = sizes[:, 1].view(-1, *[1] * (boxes.dim() - 2))
    left, top, right, bottom = boxes.unbind(-1)
    return torch.stack([width - right, top, width - left, bottom], -1)


def harmless(boxes: Tensor, valid: Tensor) -> Tensor:
    """Put the box (0, 0, 1, 1) in invalid slots, so that logs and divisions stay finite."""
    unit = torch.arange(4, device=boxes.device) // 2
    return torch.where(valid[..., None], boxes, unit.to(boxes.dtype))


def take(boxes: Tensor, index: Tensor) -> Tensor:
    """Boxes [B, N, 4] at `index` [B, S]."""
    return boxes.gather(1, index[..., None].expand(-1, -1, 4))
