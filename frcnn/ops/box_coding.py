"""Boxes as offsets from reference boxes (anchors or proposals), and back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from frcnn.ops.boxes import centres, precise, sides

MAX_LOG_GROWTH = math.log(1000 / 16)  # keeps exp() finite while the head is untrained


def encode(boxes: Tensor, references: Tensor, weights: Sequence[float]) -> Tensor:
    """The deltas [..., 4] that turn `references` into `boxes`. Both must have an area."""
    shift = (centres(boxes) - centres(references)) / sides(references)
    growth = torch.log(sides(boxes) / sides(references))
    deltas = (*shift.unbind(-1), *growth.unbind(-1))
    return torch.stack([w * delta for w, delta in zip(weights, deltas, strict=True)], -1)


def decode(deltas: Tensor, references: Tensor, weights: Sequence[float]) -> Tensor:
    """The inverse of `encode`."""
    parts = precise(deltas).unbind(-1)
    plain = torch.stack([delta / w for w, delta in zip(weights, parts, strict=True)], -1)
    centre = centres(references) + plain[..., :2] * sides(references)
    half = 0.5 * sides(references) * plain[..., 2:].clamp(max=MAX_LOG_GROWTH).exp()
    return torch.cat([centre - half, centre + half], -1)
