"""The feature pyramid network."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.model import NeckConfig
from frcnn.models.layers import ConvNorm
from frcnn.ops.boxes import without_autocast


class FeaturePyramid(nn.Module):
    """Adds each coarse map, rich in meaning, to the finer one below. Maps go fine to coarse."""

    def __init__(self, config: NeckConfig, in_channels: Sequence[int]) -> None:
        super().__init__()
        width, norm = config.channels, config.norm
        self.extra_levels = config.extra_levels
        self.laterals = nn.ModuleList(ConvNorm(count, width, 1, norm) for count in in_channels)
        self.outputs = nn.ModuleList(ConvNorm(width, width, 3, norm) for _ in in_channels)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_uniform_(module.weight, a=1)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        merged = [lateral(level) for lateral, level in zip(self.laterals, maps, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = _upsample(merged[level + 1], merged[level].shape[2:]).add_(
                merged[level]
            )
        pyramid = [output(level) for output, level in zip(self.outputs, merged, strict=True)]
        for _ in range(self.extra_levels):
            pyramid.append(pyramid[-1][:, :, ::2, ::2])
        return pyramid


def _upsample(features: Tensor, size: Sequence[int]) -> Tensor:
    with without_autocast(features):  # it would return float32
        return F.interpolate(features, size=list(size), mode="nearest")
