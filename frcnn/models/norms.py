"""One normalisation layer for every `norm` setting, so that all share their state's names."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.ops.boxes import precise

MOMENTUM = 0.1


class Norm(nn.Module):
    """Frozen, live or synchronised batch normalisation, or group normalisation."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, kind: str, channels: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.kind = kind
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels), requires_grad=kind != "frozen")
        self.bias = nn.Parameter(torch.zeros(channels), requires_grad=kind != "frozen")
        if kind != "group":
            self.register_buffer("running_mean", torch.zeros(channels))
            self.register_buffer("running_var", torch.ones(channels))
        self.activation: nn.Module = nn.Identity()  # timm keeps it inside the norm layer
        self.folded = False  # True: the convolution before has applied this layer already
        self.valid_rows: Tensor | None = None  # [rows] the RoIs that count in the statistics
        self.sum_over_ranks: Callable[[Tensor], Tensor] | None = None

    def affine(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and shift, [C] each, that normalise values of this mean and variance."""
        scale = self.weight * (variance + self.eps).rsqrt()
        return scale, self.bias - mean * scale

    def forward(self, features: Tensor) -> Tensor:
        return self.activation(features if self.folded else self._normalise(features))

    def _normalise(self, features: Tensor) -> Tensor:
        if self.kind == "group":
            groups = math.gcd(32, max(1, len(self.weight) // 2))
            normalised = F.group_norm(features, groups, self.weight, self.bias, self.eps)
            return normalised.to(features.dtype, memory_format=torch.channels_last)
        if self.kind == "frozen" or not self.training:
            moments = self.running_mean, self.running_var
        elif self.valid_rows is None and self.sum_over_ranks is None and features[:, 0].numel() > 1:
            state = self.running_mean, self.running_var, self.weight, self.bias
            return F.batch_norm(features, *state, True, MOMENTUM, self.eps)
        else:
            moments = self._batch_moments(features)
        scale, shift = (part[:, None, None].to(features.dtype) for part in self.affine(*moments))
        return torch.addcmul(shift, features, scale)

    def _batch_moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and variance over the valid rows of all ranks; updates the running ones."""
        variance, mean = torch.var_mean(precise(features), (2, 3), correction=0)
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        if self.valid_rows is not None:
            sums = torch.where(self.valid_rows[:, None], sums, 0.0)
        sums = sums.sum(1) * (features.shape[2] * features.shape[3])
        if self.sum_over_ranks is not None:
            sums = self.sum_over_ranks(sums)
        count = sums[0].clamp(min=1)
        mean = sums[1] / count
        variance = (sums[2] / count - mean.square()).clamp(min=0)
        with torch.no_grad():
            share = MOMENTUM * (count > 1).to(count.dtype)  # one value has no variance
            self.running_mean.lerp_(mean, share)
            self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), share)
        return mean, variance
