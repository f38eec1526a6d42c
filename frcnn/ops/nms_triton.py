"""NMS as one GPU kernel of a fixed shape. The host never waits, so a CUDA graph can hold it."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def nms_on_device(
    boxes: Tensor, scores: Tensor, valid: Tensor, iou_threshold: float, limit: int
) -> Tensor:
    """`nms` for float32 boxes, with one program for each row."""
    rows, count = valid.shape
    waiting = torch.where(valid, scores.float(), -torch.inf).contiguous()
    keep = torch.empty_like(waiting, dtype=torch.int8)
    slots = triton.next_power_of_2(count)
    suppress[(rows,)](
        *(boxes.contiguous(), waiting, keep, count, iou_threshold, limit, slots),
        num_warps=min(max(slots // 256, 1), 32),
        enable_fp_fusion=False,  # a fused multiply-add would round the IoU differently
    )
    return keep.bool()


@triton.jit
def suppress(boxes, scores, keep, count, iou_threshold, limit, slots: tl.constexpr):  # type: ignore[no-untyped-def]
    """The row stays in registers. Each round keeps its best box and drops that box's overlaps."""
    first = tl.program_id(0).to(tl.int64) * count
    slot = tl.arange(0, slots)
    in_row = slot < count
    corners = boxes + 4 * (first + slot)
    left = tl.load(corners, in_row, 0.0)
    top = tl.load(corners + 1, in_row, 0.0)
    right = tl.load(corners + 2, in_row, 0.0)
    bottom = tl.load(corners + 3, in_row, 0.0)
    areas = (right - left) * (bottom - top)
    waiting = tl.load(scores + first + slot, in_row, -float("inf"))

    kept = slot < 0
    rounds = 0
    score, best = tl.max(waiting, 0, return_indices=True)
    while (score > -float("inf")) & (rounds < limit):
        box = boxes + 4 * (first + best)
        x1, y1, x2, y2 = tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)
        width = tl.maximum(tl.minimum(right, x2) - tl.maximum(left, x1), 0.0)
        height = tl.maximum(tl.minimum(bottom, y2) - tl.maximum(top, y1), 0.0)
        shared = width * height
        overlap = tl.div_rn(shared, areas + (x2 - x1) * (y2 - y1) - shared)
        kept = kept | (slot == best)
        waiting = tl.where((overlap > iou_threshold) | (slot == best), -float("inf"), waiting)
        score, best = tl.max(waiting, 0, return_indices=True)
        rounds += 1
    tl.store(keep + first + slot, kept.to(tl.int8), in_row)
