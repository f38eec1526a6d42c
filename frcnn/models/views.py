"""Mirrored and rescaled views of a batch, for test-time augmentation."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.config.model import InferenceConfig, InputConfig
from frcnn.ops.boxes import mirror


class View(NamedTuple):
    scale: float
    flipped: bool

    def of_pictures(self, pictures: Tensor, sizes: Tensor, config: InputConfig) -> Tensor:
        """This view of normalised pictures [B, 3, H, W]."""
        if self.flipped:
            # Each picture turns within its own width, and the padding stays on the right.
            columns = torch.arange(pictures.shape[3], device=pictures.device)
            source = torch.where(columns < sizes[:, 1:], sizes[:, 1:] - 1 - columns, columns)
            pictures = pictures.gather(3, source[:, None, None].expand_as(pictures))
        if self.scale != 1:
            pictures = F.interpolate(pictures, None, self.scale, "bilinear", antialias=True)
            height, width = pictures.shape[2:]
            canvas = config.canvas(height, width)
            pictures = F.pad(pictures, (0, canvas[1] - width, 0, canvas[0] - height))
        return pictures.contiguous(memory_format=torch.channels_last)

    def of_boxes(self, boxes: Tensor, sizes: Tensor) -> Tensor:
        return (mirror(boxes, sizes) if self.flipped else boxes) * self.scale

    def undo(self, boxes: Tensor, sizes: Tensor) -> Tensor:
        return mirror(boxes / self.scale, sizes) if self.flipped else boxes / self.scale


def extra_views(config: InferenceConfig) -> list[View]:
    """All that `config` asks for besides the plain view, which is always used."""
    scales = dict.fromkeys((1.0, *config.scales))
    flips = (False, True) if config.flip else (False,)
    return [View(scale, flipped) for scale in scales for flipped in flips][1:]
