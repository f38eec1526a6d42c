"""Box losses. Each takes predicted deltas [B, S, 4] and gives a loss [B, S] a sample."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from frcnn.ops.box_coding import decode
from frcnn.ops.boxes import area, centres, intersection, iou, sides
from frcnn.structures import Targets

Beta = float | Tensor
BoxLoss = Callable[[Tensor, Targets, Sequence[float], Beta], Tensor]
_TINY = 1e-7


def smooth_l1(difference: Tensor, beta: Beta) -> Tensor:
    """Quadratic within `beta` of zero and linear outside. `beta` may change on the device."""
    distance = difference.abs()
    if not isinstance(beta, Tensor) and beta == 0:
        return distance
    return torch.where(distance < beta, 0.5 * distance**2 / beta, distance - 0.5 * beta)


def smooth_l1_loss(deltas: Tensor, targets: Targets, _: Sequence[float], beta: Beta) -> Tensor:
    """The inside weight multiplies the difference before smooth L1."""
    return smooth_l1(targets.inside_weights[..., None] * (deltas - targets.deltas), beta).sum(-1)


def l1_loss(deltas: Tensor, targets: Targets, weights: Sequence[float], _: Beta) -> Tensor:
    return smooth_l1_loss(deltas, targets, weights, 0.0)


def _hull(a: Tensor, b: Tensor) -> Tensor:
    corners = torch.minimum(a[..., :2], b[..., :2]), torch.maximum(a[..., 2:], b[..., 2:])
    return torch.cat(corners, -1)


def generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    union = area(a) + area(b) - intersection(a, b)
    return iou(a, b) - 1 + union / area(_hull(a, b))


def distance_iou(a: Tensor, b: Tensor) -> Tensor:
    distance = (centres(a) - centres(b)).square().sum(-1)
    return iou(a, b) - distance / sides(_hull(a, b)).square().sum(-1)


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    angle_a, angle_b = (torch.atan2(*(sides(box) + _TINY).unbind(-1)) for box in (a, b))
    mismatch = 4 / math.pi**2 * (angle_a - angle_b).square()
    weight = (mismatch / (1 - iou(a, b) + mismatch + _TINY)).detach()
    return distance_iou(a, b) - weight * mismatch


def overlap_loss(overlap: Callable[[Tensor, Tensor], Tensor]) -> BoxLoss:
    """The loss 1 - overlap(predicted box, object)."""

    def loss(deltas: Tensor, targets: Targets, weights: Sequence[float], _: Beta) -> Tensor:
        boxes = decode(deltas, targets.boxes, weights)
        return targets.inside_weights * (1 - overlap(boxes, targets.object_boxes))

    return loss


BOX_LOSSES: dict[str, BoxLoss] = {
    "smooth_l1": smooth_l1_loss,
    "l1": l1_loss,
    "iou": overlap_loss(iou),
    "giou": overlap_loss(generalised_iou),
    "diou": overlap_loss(distance_iou),
    "ciou": overlap_loss(complete_iou),
}
