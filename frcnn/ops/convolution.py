"""Convolutions and linear layers, on the fastest kernel for the device."""

import torch.nn.functional as F
from torch import Tensor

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
    output = F.conv2d(features, weight, bias, stride, padding, dilation, groups)
    return output.relu_() if relu else output


def linear(features: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    """`F.linear` on [rows, channels], then a ReLU if asked."""
    output = F.linear(features, weight, bias)
    return output.relu_() if relu else output
