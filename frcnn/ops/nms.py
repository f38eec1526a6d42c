"""Exact non-maximum suppression on independent rows of boxes."""

import torch
import torchvision
from torch import Tensor


def nms(boxes: Tensor, scores: Tensor, valid: Tensor, iou_threshold: float) -> Tensor:
    """Which of boxes [R, N, 4] survive within their own row, as a mask [R, N]."""
    keep = torch.zeros_like(valid)
    for row in valid.any(1).nonzero()[:, 0].tolist():
        index = valid[row].nonzero()[:, 0]
        kept = torchvision.ops.nms(boxes[row, index], scores[row, index], iou_threshold)
        keep[row, index[kept]] = True
    return keep


def soft_nms(
    boxes: Tensor, scores: Tensor, valid: Tensor, iou_threshold: float, min_score: float, limit: int
) -> Tensor:
    """Linear Soft-NMS: the decayed scores [R, N] of each row's first `limit` picks, else 0."""
    boxes = torch.where(valid[..., None], boxes, 0)
    waiting = torch.where(valid, scores, 0)
    picked = torch.zeros_like(scores)
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1)
    for _ in range(min(limit, scores.shape[1])):
        score, index = waiting.max(1, keepdim=True)
        picked = picked.scatter_add(1, index, torch.where(score > min_score, score, 0))
        best = boxes.gather(1, index[..., None].expand(-1, 1, 4))
        sides = boxes[..., 2:].minimum(best[..., 2:]) - boxes[..., :2].maximum(best[..., :2])
        shared = sides.clamp(min=0).prod(-1)
        iou = shared / (areas + areas.gather(1, index) - shared)
        waiting = torch.where(iou > iou_threshold, waiting * (1 - iou), waiting).scatter(
            1, index, 0
        )
    return picked
