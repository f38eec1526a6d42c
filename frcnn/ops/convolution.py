"""Convolutions and linear layers, on the fastest kernel for the device.

The kernel depends on shapes alone, never on a timing, so a run can be repeated bit for bit.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from frcnn.ops import onednn, winograd

Pair = tuple[int, int]


def conv2d(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
    groups: int = 1,
    relu: bool = False,
) -> Tensor:
    """`F.conv2d` on channels-last features, then a ReLU if asked."""
    if onednn.runs(features) and (stride, dilation, groups) == ((1, 1), (1, 1), 1):
        kernel = weight.shape[2:]
        if kernel == (3, 3) and padding == (1, 1) and _winograd_pays(features, weight):
            return _Winograd.apply(features, weight, bias, relu)
        if padding == (0, 0) and kernel == features.shape[2:]:
            rows, matrix = (part.permute(0, 2, 3, 1).flatten(1) for part in (features, weight))
            return linear(rows, matrix, bias, relu)[:, :, None, None]
        # On one thread PyTorch would leave a 1x1 convolution to MKL.
        if padding == (0, 0) and kernel == (1, 1) and torch.get_num_threads() == 1:
            return _Linear.apply(features, weight.flatten(1), bias, relu)
    output = F.conv2d(features, weight, bias, stride, padding, dilation, groups)
    return output.relu_() if relu else output


def linear(features: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`F.linear` on [rows, channels], then a ReLU if asked."""
    if onednn.runs(features) and features.dim() == 2:
        return _Linear.apply(features, weight, bias, relu)
    output = F.linear(features, weight, bias)
    return output.relu_() if relu else output


def _winograd_pays(features: Tensor, weight: Tensor) -> bool:
    """Narrow layers are too cheap to repay the features' transform, small maps the weights'."""
    batch, _, height, width = features.shape
    tiles = batch * math.ceil(height / winograd.TILE) * math.ceil(width / winograd.TILE)
    return min(weight.shape[:2]) >= 128 and tiles >= 120 and min(height, width) >= 6


class _Layer(torch.autograd.Function):
    """A layer with a bias and an optional ReLU. Subclasses give its three products."""

    @staticmethod
    def remember(ctx: Any, features: Tensor, weight: Tensor, output: Tensor, relu: bool) -> Tensor:
        output = output.detach()  # a view could not be changed in place afterwards
        ctx.save_for_backward(features, weight, output if relu else None)
        return output

    @staticmethod
    def recall(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Features, weight, and the gradient before the ReLU."""
        features, weight, rectified = ctx.saved_tensors
        if rectified is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, rectified, 0)
        return features, weight, gradient


class _Winograd(_Layer):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Any:
        output = winograd.convolve(features, weight, bias, relu)
        return _Layer.remember(ctx, features, weight, output, relu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, gradient = _Layer.recall(ctx, gradient)
        of_features, of_weight, of_bias, _ = ctx.needs_input_grad
        reverse = weight.flip(2, 3).transpose(0, 1)
        return (
            winograd.convolve(gradient, reverse, None, False) if of_features else None,
            winograd.weight_gradient(features, gradient) if of_weight else None,
            _as_rows(gradient).sum((0, 1)) if of_bias else None,
            None,
        )


class _Linear(_Layer):
    """On features [rows, C], or on each cell of maps [B, C, H, W]."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Any:
        output = onednn.times_transposed(_as_rows(features), weight[None], bias, relu)
        return _Layer.remember(ctx, features, weight, _shaped_like(features, output), relu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, gradient = _Layer.recall(ctx, gradient)
        of_features, of_weight, of_bias, _ = ctx.needs_input_grad
        rows = _as_rows(gradient)
        return (
            _shaped_like(features, onednn.times(rows, weight[None])) if of_features else None,
            onednn.transposed_times(rows, _as_rows(features))[:, 0] if of_weight else None,
            rows.sum((0, 1)) if of_bias else None,
            None,
        )


def _as_rows(features: Tensor) -> Tensor:
    """[cells, 1, C]: a single group."""
    return features.movedim(1, -1).reshape(-1, 1, features.shape[1])


def _shaped_like(features: Tensor, rows: Tensor) -> Tensor:
    return rows.view(len(features), *features.shape[2:], -1).movedim(-1, 1)
