"""The weighted gather under RoIAlign, in the form that suits each way of running it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.ops.boxes import precise

_PIECES = 16


def weighted_rows(rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """[bins, C] sums of rows [N, C]. `index` and the constant `weights` are [bins, taps]."""
    if torch.compiler.is_exporting():  # runtimes fuse nothing: a piece at a time spares memory
        pieces = zip(index.chunk(_PIECES), weights[:, None].chunk(_PIECES), strict=True)
        return torch.cat([w.to(rows.dtype) @ F.embedding(i, rows) for i, w in pieces])[:, 0]
    if torch.compiler.is_compiling():  # this fuses into one kernel; embedding_bag never does
        return (precise(rows)[index] * weights[..., None]).sum(1).to(rows.dtype)
    on_cpu = rows.is_cpu and type(rows) is Tensor
    return (_BagsOnCpu.apply if on_cpu else _bags)(rows, index, weights.to(rows.dtype))


def _bags(rows: Tensor, index: Tensor, weights: Tensor, offsets: Tensor | None = None) -> Tensor:
    return F.embedding_bag(index, rows, offsets, per_sample_weights=weights, mode="sum")


class _BagsOnCpu(torch.autograd.Function):
    """A row's gradient is a weighted gather too, of the bins that read it.

    PyTorch's own backward pass sorts slowly, and sums half-precision rows in half precision.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(index, weights)
        ctx.row_count = len(rows)
        return _bags(rows.detach(), index, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        index, weights = ctx.saved_tensors
        keys = (index.flatten().long() << 32) + torch.arange(index.numel())
        keys.numpy().sort()  # by row, then by tap; NumPy sorts with vector instructions
        offsets = torch.searchsorted(keys, torch.arange(ctx.row_count) << 32)
        taps = keys & 0xFFFFFFFF
        bins, weights = taps // index.shape[1], weights.flatten().index_select(0, taps)
        return _bags(gradient.contiguous(), bins, weights, offsets), None, None
