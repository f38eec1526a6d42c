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
