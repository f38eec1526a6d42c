"""Linear Soft-NMS (Bodla et al., 2017) on independent rows of boxes."""

import torch
from torch import Tensor

from frcnn.ops.boxes import iou, take


# As an operator, this shows tracers one call of a fixed shape.
@torch.library.custom_op("frcnn::soft_nms", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def soft_nms(
    boxes: Tensor, scores: Tensor, valid: Tensor, iou_threshold: float, min_score: float, limit: int
) -> Tensor:
    """The decayed scores [R, N] of each row's first `limit` picks above `min_score`, else 0.

    A pick scales by 1 - IoU the scores of the boxes that hard NMS would remove.
    """
    # Most classes have no candidates, and the others few.
    rows = valid.any(1).nonzero()
    columns = valid[rows[:, 0]].argsort(dim=1, descending=True, stable=True)
    slots = rows, columns[:, : int(valid.sum(1).max())]
    boxes, waiting = boxes[slots], torch.where(valid, scores, 0)[slots]
    picked = torch.zeros_like(waiting)
    for _ in range(min(limit, waiting.shape[1])):
        score, index = waiting.max(1, keepdim=True)
        if score.max() <= min_score:
            break
        picked.scatter_add_(1, index, torch.where(score > min_score, score, 0))
        overlap = iou(take(boxes, index), boxes)
        waiting = torch.where(overlap > iou_threshold, waiting * (1 - overlap), waiting)
        waiting.scatter_(1, index, 0)
    return scores.new_zeros(scores.shape).index_put_(slots, picked)


@soft_nms.register_fake
def _decayed(
    boxes: Tensor, scores: Tensor, valid: Tensor, iou_threshold: float, min_score: float, limit: int
) -> Tensor:
    return scores.new_empty(scores.shape)
