"""Resizing and padding in operators that ONNX has.

ONNX's own Resize rounds differently from PyTorch's, and a pixel that is off by one can change
which of two close boxes survives NMS. So PyTorch's fixed-point filter is spelt out here.
"""

from typing import cast

import torch
from torch import Tensor, nn

from frcnn.config.model import InputConfig

_WEIGHT_LIMIT = 2**15  # weights are scaled by the largest power of two that keeps them in int16
_WEIGHT_BITS = 22


class Preprocess(nn.Module):
    """`InputConfig.resized`, `InputConfig.canvas` and `ops.resize` for one picture of any size."""

    def __init__(self, config: InputConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From uint8 [H, W, 3]: the canvas, the resized height and width, and the original ones.

        The canvas is [rows, step, columns, step, 3], which tells the tracer of the detector that
        its sides are multiples of `step`.
        """
        config, step = self.config, self.config.canvas_multiple
        original = torch.stack([torch.full((), side) for side in image.shape[:2]]).double()
        limits = torch.tensor([config.short_side, config.long_side], dtype=torch.float64)
        scale = (limits / torch.stack([original.amin(0), original.amax(0)])).amin(0)
        size = (original * scale).round().clamp(min=1)
        rows, columns = ((size.long().clamp(min=32) + step - 1) // step).tolist()

        # Each pass transposes, so that it gathers whole rows.
        for axis, blocks in ((1, columns), (0, rows)):
            torch._check(blocks >= 2)  # so that tracing does not ask; the graph holds for 1 too
            image = _resize_rows(image.transpose(0, 1), original[axis], size[axis], blocks * step)
        return image.reshape(rows, step, columns, step, 3), size.long(), original.long()


def _resize_rows(image: Tensor, old: Tensor, new: Tensor, padded: int) -> Tensor:
    """uint8 [old, N, 3] as [padded, N, 3]: a triangle filter as wide as the reduction."""
    scale = old / new
    reach = scale.clamp(min=1)
    taps = cast(int, (2 * reach + 1).long().item())  # `int()` would fix it in the graph
    torch._check(taps >= 3)
    row = torch.arange(padded).double()[:, None]
    centre = scale * (row + 0.5)
    source = (centre - reach + 0.5).floor().clamp(min=0) + torch.arange(taps).double()
    weights = (1 - ((source - centre + 0.5) / reach).abs()).clamp(min=0)
    weights = weights * ((source < old) & (row < new)).double()
    weights = weights / weights.sum(1, keepdim=True).clamp(min=0.25)  # padding's sum is 0

    powers = torch.tensor([2**bits for bits in range(_WEIGHT_BITS + 1)], dtype=torch.float64)
    unit = (powers * (weights.amax((0, 1)) * powers + 0.5 < _WEIGHT_LIMIT).double()).amax(0)
    weights = ((weights * unit + 0.5).floor() / unit).float()
    index = torch.minimum(source, old - 1).long().flatten()
    gathered = image.flatten(1).index_select(0, index).view(padded, taps, -1)
    mixed = torch.bmm(weights[:, None], gathered.float())
    return (mixed + 0.5).clamp(max=255).to(torch.uint8).view(padded, image.shape[1], 3)
