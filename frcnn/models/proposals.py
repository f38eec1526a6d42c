"""From the RPN's output at every anchor to a few likely boxes."""

import torch
from torch import Tensor

from frcnn.config.model import RpnConfig
from frcnn.models.anchor_grid import Anchors
from frcnn.ops.box_coding import decode
from frcnn.ops.boxes import clip, harmless, sides, take
from frcnn.ops.nms import nms
from frcnn.ops.sampling import top_slots
from frcnn.structures import Detections


def propose(
    logits: Tensor,
    deltas: Tensor,
    anchors: Anchors,
    sizes: Tensor,
    config: RpnConfig,
    training: bool,
) -> Detections:
    """The best boxes of each image, from logits [B, N] and deltas [B, N, 4]."""
    pre_nms = config.train_pre_nms if training else config.test_pre_nms
    top_n = config.train_top_n if training else config.test_top_n
    logits, index = top_of_each_level(logits, anchors, pre_nms)
    boxes = clip(decode(take(deltas, index), anchors.boxes[index], config.delta_weights), sizes)
    valid = (logits > -torch.inf) & (logits.sigmoid() >= config.min_score)
    valid = valid & (sides(boxes).amin(-1) >= max(config.min_size, 1e-6))

    # Each level of each image is a row of its own. Logits rank them: sigmoid would make ties.
    rows = boxes.view(-1, pre_nms, 4), logits.view(-1, pre_nms), valid.view(-1, pre_nms)
    kept = nms(*rows, config.nms_iou, top_n).view_as(valid)
    logits, best = top_slots(torch.where(kept, logits, -torch.inf), top_n)
    valid = logits > -torch.inf
    boxes = harmless(take(boxes, best), valid)
    return Detections(boxes, logits.sigmoid(), torch.zeros_like(best), valid)


def top_of_each_level(logits: Tensor, anchors: Anchors, count: int) -> tuple[Tensor, Tensor]:
    """Logits and anchor indices, [B, levels × count] each; -inf marks a spare slot."""
    logits = torch.where(anchors.on_picture, logits, -torch.inf)
    values, indices, start = [], [], 0
    for level in logits.split(anchors.counts, 1):
        best, index = top_slots(level, count)
        values.append(best)
        indices.append(start + index)
        start = start + level.shape[1]
    return torch.cat(values, 1), torch.cat(indices, 1)
