"""All levels of a feature pyramid as one table with a row a cell, so that one gather serves all."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


def per_level(values: Sequence[int], level: Tensor) -> Tensor:
    """`values[level]`, without copying a list to the device, which would make the host wait."""
    found = torch.full_like(level, values[0])
    for number, value in enumerate(values[1:], 1):
        found = torch.where(level == number, value, found)
    return found


class FeatureTable(NamedTuple):
    """It holds one tensor alone, so that no more than that passes between compiled regions."""

    rows: Tensor  # [B * cells, C], ordered by level, image, row and column
    heights: list[int]
    widths: list[int]
    strides: Sequence[int]

    @staticmethod
    def of(maps: Sequence[Tensor], strides: Sequence[int]) -> "FeatureTable":
        rows = torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in maps])
        heights, widths = ([level.shape[axis] for level in maps] for axis in (2, 3))
        return FeatureTable(rows, heights, widths, strides)

    def maps(self) -> list[Tensor]:
        """[B, C, H, W] each, channels-last. As views of the table they take no more memory."""
        cells = self._cells()
        images = self.rows.shape[0] // sum(cells)
        parts = self.rows.split([images * count for count in cells])
        return [
            part.view(images, height, width, self.channels).permute(0, 3, 1, 2)
            for part, height, width in zip(parts, self.heights, self.widths, strict=True)
        ]

    def _cells(self) -> list[int]:
        return [height * width for height, width in zip(self.heights, self.widths, strict=True)]

    @property
    def starts(self) -> list[int]:
        """The first cell of each level, within an image."""
        return list(accumulate(self._cells()[:-1], initial=0))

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
