"""Draws docs/images/target_layer.png: the RPN's target layer at work on one generated picture."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image
from torch import Tensor

from frcnn.config.model import AnchorConfig, RpnConfig
from frcnn.data.synthetic import Scene, draw_scene
from frcnn.models.anchor_grid import AnchorGrid
from frcnn.models.rpn import RegionProposalNetwork
from frcnn.ops.boxes import centres
from frcnn.ops.feature_table import FeatureTable
from frcnn.structures import IGNORED, POSITIVE, GroundTruth

FILE = Path(__file__).parents[1] / "docs" / "images" / "target_layer.png"
HEIGHT, WIDTH, STRIDE = 600, 800, 16
GREY, BLUE, AMBER, RED, GREEN = "#9ca3af", "#2563eb", "#d97706", "#dc2626", "#059669"


def outline(axes: Axes, boxes: Tensor, colour: str, width: float = 1.0) -> None:
    for left, top, right, bottom in boxes.tolist():
        sides = right - left, bottom - top
        axes.add_patch(Rectangle((left, top), *sides, fill=False, color=colour, linewidth=width))


def dots(axes: Axes, boxes: Tensor, colour: str, size: float = 3) -> None:
    axes.scatter(*centres(boxes).T, s=size, color=colour, linewidths=0)


def main() -> None:
    scene = Scene(HEIGHT, WIDTH, objects=(3, 3), sizes=(110, 260))
    picture, objects = draw_scene(scene, np.random.default_rng(3))
    boxes = torch.tensor([[(x, y, x + w, y + h) for _, (x, y, w, h) in objects]]).float()
    truth = GroundTruth(boxes, torch.zeros(1, 3, dtype=torch.int64), torch.ones(1, 3).bool())
    sizes = torch.tensor([[HEIGHT, WIDTH]])

    grid = AnchorGrid(AnchorConfig(sizes=((128, 256, 512),)))
    table = FeatureTable.of([torch.zeros(1, 1, HEIGHT // STRIDE, WIDTH // STRIDE)], [STRIDE])
    anchors = grid(table, (HEIGHT, WIDTH), sizes)
    rpn = RegionProposalNetwork(RpnConfig(border_margin=0), 1, grid.per_cell)
    usable = rpn.usable_anchors(anchors, sizes)[0]
    match, targets = rpn.targets(anchors, sizes, truth, torch.tensor([0]))
    ignored, positive = (
        anchors.boxes[usable & (match.state[0] == state)] for state in (IGNORED, POSITIVE)
    )
    drawn = [targets.boxes[targets.labels == label] for label in (1, 0)]

    figure = Figure((9, 7.2), layout="constrained")
    panels = figure.subplots(2, 2).flatten()
    titles = (
        f"1. Anchors: {len(anchors.boxes):,}, with the nine of one cell in blue",
        f"2. Inside filter: {usable.sum():,} remain (centres in blue)",
        f"3. Labels: {len(positive)} positive (green), {len(ignored)} ignored (amber)",
        f"4. Sample: {len(drawn[0])} positive (green), {len(drawn[1])} negative (red)",
    )
    for axes, title in zip(panels, titles, strict=True):
        axes.imshow(picture.convert("L"), "gray", vmin=-500, vmax=255)
        axes.set(title=title, xticks=[], yticks=[], xlim=(0, WIDTH), ylim=(HEIGHT, 0))
        axes.title.set_fontsize(10)
        outline(axes, boxes[0], "black", 2)
    dots(panels[0], anchors.boxes, GREY)
    outline(panels[0], anchors.boxes.view(HEIGHT // STRIDE, -1, 9, 4)[18, 25], BLUE)
    dots(panels[1], anchors.boxes[usable], BLUE)
    dots(panels[2], ignored, AMBER, 6)
    outline(panels[2], positive, GREEN)
    outline(panels[3], drawn[0], GREEN)
    dots(panels[3], drawn[1], RED, 8)
    figure.savefig(FILE, dpi=100)
    Image.open(FILE).quantize(128, Image.Quantize.FASTOCTREE).save(FILE, optimize=True)


if __name__ == "__main__":
    main()
