"""From a score and a box for every proposal and class to the final detections."""

import torch
from torch import Tensor

from frcnn.config.model import InferenceConfig
from frcnn.ops.boxes import sides, take
from frcnn.ops.nms import nms
from frcnn.ops.sampling import top_slots
from frcnn.ops.soft_nms import soft_nms
from frcnn.structures import Detections

SMALLEST_SIDE = 0.01


def select_detections(
    scores: Tensor, boxes: Tensor, valid: Tensor, config: InferenceConfig
) -> Detections:
    """NMS within each class of scores [B, N, classes] and boxes [B, N, classes, 4]."""
    images, proposals, _ = scores.shape
    valid = valid[..., None] & (scores > config.min_score)
    valid = valid & (sides(boxes).amin(-1) >= SMALLEST_SIDE)
    boxes, scores, valid = (part.transpose(1, 2).flatten(0, 1) for part in (boxes, scores, valid))
    if config.nms == "soft":
        limits = config.nms_iou, config.min_score, config.max_detections
        scores = soft_nms(boxes, scores, valid, *limits)
        kept = scores > config.min_score
    else:
        kept = nms(boxes, scores, valid, config.nms_iou, config.max_detections)

    ranked = torch.where(kept, scores, -1.0).reshape(images, -1)
    scores, best = top_slots(ranked, config.max_detections)
    boxes = take(boxes.reshape(images, -1, 4), best)
    return Detections(boxes, scores, best // proposals, scores >= 0)
