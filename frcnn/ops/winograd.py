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
_BAND_VALUES = 600 * 256  # tiles x channels worked on at a time, to stay in the cache


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """Features [B, C, H, W] convolved with weight [O, C, 3, 3]: [B, O, H, W], channels-last."""
    batch, channels, height, width = features.shape
    windows = _Tiling.of(features, border=1)
    rows, columns = math.ceil(height / TILE), math.ceil(width / TILE)
    output = features.new_empty(batch * rows, TILE, columns, TILE, len(weight))
    band_rows = _even_share(batch * rows, _BAND_VALUES // (columns * channels))
    kernels = _KERNEL(_Tiling.stacked(weight.permute(0, 2, 3, 1).flatten(1, 2)))
    packed = onednn.pack(kernels.transpose(0, 1), band_rows * columns)
    bands = zip(output.split(band_rows), windows.corners.split(band_rows * columns), strict=True)
    for band, corners in bands:
        products = onednn.times_transposed(_INPUT(windows._replace(corners=corners)), packed)
        tiles = _OUTPUT(_Tiling.stacked(products))
        tiles = tiles.view(-1, columns, TILE, TILE, len(weight)).transpose(1, 2)
        torch.add(tiles, 0 if bias is None else bias, out=band)
        if relu:
            band.relu_()
    output = output.view(batch, rows * TILE, columns * TILE, -1)[:, :height, :width]
    return output.contiguous().permute(0, 3, 1, 2)


def weight_gradient(features: Tensor, gradient: Tensor) -> Tensor:
    """The weight's gradient [O, C, 3, 3], given the output's [B, O, H, W]."""
    channels = features.shape[1]
    windows, tiles = _Tiling.of(features, border=1), _Tiling.of(gradient, border=0)
    total = features.new_zeros(gradient.shape[1], 9, channels)
    count = len(tiles.corners)
    for band in torch.arange(count).split(_even_share(count, _BAND_VALUES // channels)):
        kernels = onednn.transposed_times(
            _OUTPUT_GRADIENT(tiles._replace(corners=tiles.corners[band])),
            _INPUT(windows._replace(corners=windows.corners[band])),
        )
        total += _KERNEL_GRADIENT(_Tiling.stacked(kernels))
    return total.view(-1, 3, 3, channels).permute(0, 3, 1, 2)


def _even_share(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / max(most, 1)))


class _Tiling(NamedTuple):
    """Square patches of a map whose pixels are the rows of a table."""

    pixels: Tensor  # [P, C]
    width: int
    corners: Tensor  # [T] int32, the row of each patch's top left pixel

    @classmethod
    def of(cls, features: Tensor, border: int) -> "_Tiling":
        _, channels, height, width = features.shape
        padding = (0, 0, border, border + -width % TILE, border, border + -height % TILE)
        padded = features.permute(0, 2, 3, 1)
        padded = F.pad(padded, padding) if any(padding) else padded
        pixels = padded.contiguous().view(-1, channels)
        index = torch.arange(len(pixels), dtype=torch.int32).view(padded.shape[:3])
        return cls(pixels, padded.shape[2], index[:, :height:TILE, :width:TILE].flatten())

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
