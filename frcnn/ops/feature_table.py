"""All levels of a feature pyramid as one table with a row a cell, so that one gather serves all."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


def per_level(values: Sequence[int], level: Tensor) -> Tensor:
    """`values[level]`, without copying a list to the device, which would make the host wait."""
    found = torch.full_like(level, values[0])
    for number, value in enumerate(values[1:], 1):
        found = torch.where(level == number, value, found)
    return found


class FeatureTable:
    """`rows` is [B * cells, C], ordered by level, image, row and column."""

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        self.strides = strides
        self.heights = [level.shape[2] for level in maps]
        self.widths = [level.shape[3] for level in maps]
        cells = (level.shape[2] * level.shape[3] for level in maps)
        *self.starts, _ = accumulate(cells, initial=0)  # of each level, within an image
        by_cell = [level.permute(0, 2, 3, 1) for level in maps]
        rows = [level.flatten(0, 2) for level in by_cell]
        self.rows = torch.cat(rows)
        # [B, C, H, W] each, channels-last. As views of the table they take no more memory.
        parts = self.rows.split([part.shape[0] for part in rows])
        self.maps = [
            part.view(level.shape).permute(0, 3, 1, 2)
            for part, level in zip(parts, by_cell, strict=True)
        ]

    def layout(self, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first row, height and width of the maps `level` [B, S], each [B, S, 1]."""
        image = torch.arange(level.shape[0], device=level.device)[:, None]
        height, width = per_level(self.heights, level), per_level(self.widths, level)
        first = level.shape[0] * per_level(self.starts, level) + image * height * width
        return first[..., None], height[..., None], width[..., None]

    def patches(self, cell: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The size × size neighbourhoods of cells [B, S], numbered within an image.

        Returns features [B * S, C, size, size], zero beyond the map's edge as under a padded
        convolution, and the mask [B * S, 1, size, size] of what lies on the map.
        """
        level = torch.zeros_like(cell)
        for start in self.starts[1:]:
            level = level + (cell >= start)
        first, height, width = self.layout(level)
        place = (cell - per_level(self.starts, level))[..., None]
        reach = torch.arange(size, device=cell.device) - size // 2
        y, x = place // width + reach, place % width + reach
        on_map = ((y >= 0) & (y < height))[..., None] & ((x >= 0) & (x < width))[..., None, :]
        index = torch.where(on_map, (first + y * width)[..., None] + x[..., None, :], 0)
        features = self.rows.index_select(0, index.flatten()).view(-1, size, size, self.channels)
        on_map = on_map.view(-1, 1, size, size)
        return features.permute(0, 3, 1, 2) * on_map, on_map

    @property
    def channels(self) -> int:
        return self.rows.shape[1]
