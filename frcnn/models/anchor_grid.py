"""The anchors of a pyramid, and which of them each picture may use."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.config.model import AnchorConfig
from frcnn.ops.anchors import cell_anchors, grid_anchors
from frcnn.ops.boxes import centres
from frcnn.ops.feature_table import FeatureTable


class Anchors(NamedTuple):
    boxes: Tensor  # [N, 4] all levels, fine to coarse
    counts: list[int]  # anchors in each level
    on_picture: Tensor  # [B, N] False where an anchor is centred on padding


class AnchorGrid(nn.Module):
    cells: Tensor  # [levels, A, 4]

    def __init__(self, config: AnchorConfig) -> None:
        super().__init__()
        self.as_torchvision = config.grid == "torchvision"
        cells = torch.stack([cell_anchors(sizes, config.ratios) for sizes in config.sizes])
        self.register_buffer("cells", cells.round() if self.as_torchvision else cells, False)
        self.per_cell = cells.shape[1]

    def forward(self, table: FeatureTable, canvas: Sequence[int], sizes: Tensor) -> Anchors:
        levels = []
        grids = zip(self.cells, table.heights, table.widths, table.strides, strict=True)
        for cell, height, width, stride in grids:
            if self.as_torchvision:
                spacing, offset = (canvas[0] // height, canvas[1] // width), 0.0
            else:
                spacing, offset = (stride, stride), 0.5
            levels.append(grid_anchors(cell, (height, width), spacing, offset))
        boxes = torch.cat(levels)
        x, y = centres(boxes).unbind(1)
        on_picture = (x < sizes[:, 1:]) & (y < sizes[:, :1])
        if self.as_torchvision:
            on_picture = torch.ones_like(on_picture)
        return Anchors(boxes, [level.shape[0] for level in levels], on_picture)
