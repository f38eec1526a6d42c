"""Float32 matrix products on oneDNN, written as 1x1 convolutions.

PyTorch sends `@` to MKL, which leaves AVX-512 unused on AMD's processors and runs at under half of
oneDNN's speed there. Nothing here records gradients.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_ON_X86 = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
_NO_PADDING, _ONES = [0, 0], [1, 1]


def runs(features: Tensor) -> bool:
    """Whether this is eager float32 work on an x86 CPU. Tracers must see the plain operators."""
    return (
        not torch.compiler.is_compiling()
        and type(features) is Tensor
        and features.is_cpu
        and features.dtype == torch.float32
        and features.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and _ON_X86
        and bool(torch.backends.mkldnn.enabled)
    )


def pack(matrices: Tensor, rows: int) -> Tensor:
    """Matrices [G, N, K] in oneDNN's own layout, for several products with about so many rows."""
    groups, _, inputs = matrices.shape
    shape = [1, groups * inputs, rows, 1]
    return torch.ops.mkldnn._reorder_convolution_weight(
        _as_kernel(matrices), _NO_PADDING, _ONES, _ONES, groups, shape
    )


def times_transposed(
    left: Tensor, right: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """[M, G, K] times each of [G, N, K], transposed: [M, G, N]. `right` may be packed."""
    rows, groups, _ = left.shape
    output = torch.ops.mkldnn._convolution_pointwise(
        *(_as_image(left), right if right.is_mkldnn else _as_kernel(right), bias),
        *(_NO_PADDING, _ONES, _ONES, groups, "relu" if relu else "none", [], ""),
    )
    return output.permute(0, 2, 3, 1).reshape(rows, groups, -1)


def times(left: Tensor, right: Tensor) -> Tensor:
    """[M, G, K] times each of [G, K, N]: [M, G, N]."""
    rows, groups, _ = left.shape
    output = torch.ops.mkldnn._convolution_transpose_pointwise(
        *(_as_image(left), _as_kernel(right), None),
        *(_NO_PADDING, _NO_PADDING, _ONES, _ONES, groups, "none", [], ""),
    )
    return output.permute(0, 2, 3, 1).reshape(rows, groups, -1)


def transposed_times(left: Tensor, right: Tensor) -> Tensor:
    """[K, G, M], transposed, times [K, G, N], group by group: [M, G, N]."""
    inner, groups, rows = left.shape
    # A channel shuffle is a transposition, and several times faster than a strided copy.
    transposed = F.channel_shuffle(_as_image(left.transpose(0, 1)), inner).permute(0, 2, 3, 1)
    return times(transposed.reshape(groups, rows, inner).transpose(0, 1), right.transpose(0, 1))


def _as_image(rows: Tensor) -> Tensor:
    return rows.contiguous().view(1, len(rows), 1, -1).permute(0, 3, 1, 2)


def _as_kernel(matrices: Tensor) -> Tensor:
    return matrices.contiguous().view(-1, 1, 1, matrices.shape[-1]).permute(0, 3, 1, 2)
