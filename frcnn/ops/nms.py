"""Exact non-maximum suppression on independent rows of boxes."""

import torch
import torchvision
from torch import Tensor

from frcnn.ops.boxes import iou

_CPU_BLOCK = 256
_GPU_CALL = 8192  # boxes a call; torchvision's kernel compares all their pairs
_LONGEST_TRITON_ROW = 16384


def nms(
    boxes: Tensor, scores: Tensor, valid: Tensor, iou_threshold: float, limit: int | None = None
) -> Tensor:
    """Which of boxes [R, N, 4] survive within their own row, as a mask [R, N].

    Only a row's best `limit` survivors are marked. Ties in score go to the lower index.
    """
    compiled = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    on_triton = compiled and boxes.is_cuda and boxes.dtype == torch.float32
    operator = _triton_nms if on_triton and boxes.shape[1] <= _LONGEST_TRITON_ROW else _nms
    limit = 2**31 - 1 if limit is None else limit
    return operator(boxes.detach(), scores.detach(), valid, iou_threshold, limit)


# As operators, these show tracers one call of a fixed shape.
@torch.library.custom_op("frcnn::nms", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _nms(boxes: Tensor, scores: Tensor, valid: Tensor, iou_threshold: float, limit: int) -> Tensor:
    search = nms_in_blocks if boxes.is_cpu else nms_side_by_side
    return search(boxes, scores, valid, iou_threshold, limit)


@torch.library.custom_op("frcnn::triton_nms", mutates_args=())
def _triton_nms(
    boxes: Tensor, scores: Tensor, valid: Tensor, iou_threshold: float, limit: int
) -> Tensor:
    from frcnn.ops.nms_triton import nms_on_device  # Triton comes with CUDA builds alone

    return nms_on_device(boxes, scores, valid, iou_threshold, limit)


@_nms.register_fake
@_triton_nms.register_fake
def _mask(boxes: Tensor, scores: Tensor, valid: Tensor, iou_threshold: float, limit: int) -> Tensor:
    return valid.new_empty(valid.shape)


def nms_in_blocks(
    boxes: Tensor, scores: Tensor, valid: Tensor, iou_threshold: float, limit: int
) -> Tensor:
    """For a CPU: one row after another."""
    rows, columns = _ranked_slots(scores, valid)
    ranked = boxes[rows, columns]
    found, start = [rows[:0]], 0
    for count in rows.unique_consecutive(return_counts=True)[1].tolist():
        found.append(start + _survivors(ranked[start : start + count], iou_threshold, limit))
        start += count
    kept = torch.cat(found)
    keep = valid.new_zeros(valid.shape)
    keep[rows[kept], columns[kept]] = True
    return keep


def _survivors(boxes: Tensor, iou_threshold: float, limit: int) -> Tensor:
    """The indices that NMS keeps of boxes [N, 4], which come best first.

    torchvision's kernel takes one pair at a time. So it only settles each block within itself,
    after vector arithmetic has removed what the earlier blocks' survivors suppress.
    """
    kept = torch.empty(0, dtype=torch.int64)
    for block in torch.arange(len(boxes)).split(_CPU_BLOCK):
        if len(kept) >= limit:
            break
        if len(kept):
            planes = boxes[kept].T.contiguous().T
            overlap = iou(boxes[block, None], planes).nan_to_num_().amax(1)
            block = block[overlap.double() <= iou_threshold]
        order = -block.to(boxes.dtype)
        kept = torch.cat([kept, block[torchvision.ops.nms(boxes[block], order, iou_threshold)]])
    return kept[:limit]


def nms_side_by_side(
    boxes: Tensor, scores: Tensor, valid: Tensor, iou_threshold: float, limit: int
) -> Tensor:
    """For a GPU, where each call makes the host wait: rows are moved apart to share a call."""
    rows, columns = _ranked_slots(scores, valid)
    ranked = boxes[rows, columns].double()  # in float32 the move would round the coordinates
    kept = torch.zeros_like(rows, dtype=torch.bool)
    for call in torch.arange(len(rows), device=rows.device).split(_share(valid.sum(1).tolist())):
        spacing = ranked[call].max() - ranked[call].min() + 1
        apart = ranked[call] + spacing * rows[call, None]
        kept.index_fill_(0, call[torchvision.ops.nms(apart, -call.double(), iou_threshold)], True)
    place = torch.zeros_like(valid, dtype=torch.int64).index_put_((rows, columns), kept.cumsum(0))
    keep = valid.new_zeros(valid.shape).index_put_((rows, columns), kept)
    totals = keep.sum(1, keepdim=True)
    return keep & (place - (totals.cumsum(0) - totals) <= limit)


def _share(counts: list[int]) -> list[int]:
    """How many boxes go in each call, given each row's. No row is split."""
    calls: list[int] = []
    for count in filter(None, counts):
        if calls and calls[-1] + count <= _GPU_CALL:
            calls[-1] += count
        else:
            calls.append(count)
    return calls


def _ranked_slots(scores: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The row and column of each valid slot, by row and then best first."""
    rows, columns = valid.nonzero().unbind(1)
    by_score = scores[rows, columns].argsort(descending=True, stable=True)
    return rows, columns[by_score[rows[by_score].argsort(stable=True)]]
