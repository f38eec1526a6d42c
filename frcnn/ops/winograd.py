"""3x3 convolution with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

A 4x4 tile of the output depends on a 6x6 window of the input. After a linear transform of window
and kernel, the convolution is 36 independent matrix products over channels; a third transform
gives the tile. The transforms are sparse sums of whole pixels, which `embedding_bag` does in one
pass over channels-last memory. Stride and padding are 1. Nothing here records gradients.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.ops import onednn

TILE, WINDOW = 4, 6
# With infinity. These round less than the usual 0, 1, -1, 2, -2.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
_BAND_VALUES = 256 * 256  # tiles x channels worked on at a time, to stay in the cache
Band = tuple[slice, slice]  # images, and rows of pixels


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """Features [B, C, H, W] convolved with weight [O, C, 3, 3]: [B, O, H, W], channels-last."""
    batch, channels, height, width = features.shape
    packed = onednn.pack(
        _KERNEL(_Tiling.stacked(weight.permute(0, 2, 3, 1).flatten(1, 2))).transpose(0, 1),
        _BAND_VALUES // channels + 1,
    )
    output = features.new_empty(batch, height, width, len(weight))
    for band in _bands(features):
        products = onednn.times_transposed(_INPUT(_Tiling.of(features, band, border=1)), packed)
        tiles, target = _OUTPUT(_Tiling.stacked(products)), output[band]
        del products
        shape = len(target), -1, math.ceil(width / TILE), TILE, TILE, len(weight)
        pixels = tiles.view(shape).transpose(2, 3).flatten(3, 4).flatten(1, 2)
        torch.add(pixels[:, : target.shape[1], :width], 0 if bias is None else bias, out=target)
        if relu:
            target.relu_()
    return output.permute(0, 3, 1, 2)


def weight_gradient(features: Tensor, gradient: Tensor) -> Tensor:
    """The weight's gradient [O, C, 3, 3], given the output's [B, O, H, W]."""
    channels = features.shape[1]
    total = features.new_zeros(gradient.shape[1], 9, channels)
    for band in _bands(features):
        kernels = onednn.transposed_times(
            _OUTPUT_GRADIENT(_Tiling.of(gradient, band, border=0)),
            _INPUT(_Tiling.of(features, band, border=1)),
        )
        total += _KERNEL_GRADIENT(_Tiling.stacked(kernels))
    return total.view(-1, 3, 3, channels).permute(0, 3, 1, 2)


def _bands(features: Tensor) -> list[Band]:
    """Rows of a large map, or several small maps whole."""
    batch, channels, height, width = features.shape
    tile_rows = math.ceil(height / TILE)
    fitting = _BAND_VALUES // (math.ceil(width / TILE) * channels)
    images, rows = _even_share(batch, fitting // tile_rows), TILE * _even_share(tile_rows, fitting)
    return [
        (slice(first, first + images), slice(top, min(top + rows, height)))
        for first in range(0, batch, images)
        for top in range(0, height, rows)
    ]


def _even_share(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / max(most, 1)))


class _Tiling(NamedTuple):
    """Square patches of a map whose pixels are the rows of a table."""

    pixels: Tensor  # [P, C]
    width: int
    corners: Tensor  # [T] int32, the row of each patch's top left pixel

    @classmethod
    def of(cls, features: Tensor, band: Band, border: int) -> "_Tiling":
        """The tiles of one band, each with this many pixels around it; zeros beyond the map."""
        (images, rows), (_, channels, height, width) = band, features.shape
        count = rows.stop - rows.start
        top, bottom = rows.start - border, rows.stop + -count % TILE + border
        inside = features.permute(0, 2, 3, 1)[images, max(top, 0) : bottom]
        sides = (border, -width % TILE + border, max(-top, 0), max(bottom - height, 0))
        padded = (F.pad(inside, (0, 0, *sides)) if any(sides) else inside).contiguous()
        pixels = padded.view(-1, channels)
        index = torch.arange(len(pixels), dtype=torch.int32).view(padded.shape[:3])
        return cls(pixels, padded.shape[2], index[:, :count:TILE, :width:TILE].flatten())

    @classmethod
    def stacked(cls, patches: Tensor) -> "_Tiling":
        """Patches [T, side * side, C], one below another."""
        pixels, area = patches.flatten(0, 1).contiguous(), patches.shape[1]
        return cls(pixels, math.isqrt(area), torch.arange(0, len(pixels), area, dtype=torch.int32))


class _Transform:
    """M X M^T for each patch X, as one bag of weighted pixels for each entry of the result."""

    def __init__(self, matrix: np.ndarray) -> None:
        square = np.kron(matrix, matrix)
        entry, pixel = np.nonzero(abs(square) > 1e-12)
        self.down, self.across = torch.from_numpy(np.stack(divmod(pixel, matrix.shape[1]))).int()
        self.weights = torch.from_numpy(square[entry, pixel]).float()
        self.sizes = torch.from_numpy(np.bincount(entry)).int()

    def __call__(self, tiling: _Tiling) -> Tensor:
        """[T, entries, C]"""
        count = len(tiling.corners)
        index = tiling.corners[:, None] + (self.down * tiling.width + self.across)
        sizes = self.sizes.repeat(count)
        sums = F.embedding_bag(
            index.flatten(),
            tiling.pixels,
            sizes.cumsum(0, dtype=torch.int32) - sizes,
            mode="sum",
            per_sample_weights=self.weights.repeat(count),
        )
        return sums.view(count, len(self.sizes), -1)


def _powers(count: int) -> np.ndarray:
    """[6, count]: evaluates a polynomial of so many coefficients at the points and at infinity."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_INPUT = _Transform(np.linalg.inv(_powers(WINDOW)).T)
_OUTPUT, _OUTPUT_GRADIENT = _Transform(_powers(TILE).T), _Transform(_powers(TILE))
_KERNEL, _KERNEL_GRADIENT = _Transform(_powers(3)), _Transform(_powers(3).T)
