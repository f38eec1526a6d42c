"""Labelling the anchors of a COCO-sized picture with each matcher, beside torchvision's matcher."""

from collections.abc import Iterator
from functools import partial

import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from frcnn.allocator import keep_freed_memory
from frcnn.config.model import ModelConfig, RpnConfig
from frcnn.models.targets import TargetLayer
from frcnn.ops.anchors import cell_anchors, grid_anchors
from frcnn.ops.matching import MATCHERS
from frcnn.structures import GroundTruth
from scripts.benchmarks.harness import Job, Row, Settings, interleaved_apart
from scripts.benchmarks.workload import workload


def run(settings: Settings) -> Iterator[Row]:
    size = (128, 192) if settings.quick else (768, 1088)
    anchors = _anchors(*size)
    for count in (10,) if settings.quick else (10, 1000):
        case = anchors.numpy(), workload(None, 1, size, count).boxes, settings.device
        *costs, peer = interleaved_apart(
            *(partial(_frcnn, name, *case) for name in MATCHERS),
            partial(_torchvision, *case),
            rounds=3,
        )
        for matcher, ours in zip(MATCHERS, costs, strict=True):
            name = f"{matcher}: {len(anchors):,} anchors, {count:,} objects"
            yield Row(name, "ms", 1e3 * ours.seconds, 1e3 * peer.seconds, "torchvision's max IoU")
            yield Row(
                f"{name}, peak", "MB", ours.megabytes, peer.megabytes, "torchvision's max IoU"
            )


def _anchors(height: int, width: int) -> Tensor:
    config = ModelConfig()
    cells = [cell_anchors(sizes, config.anchors.ratios) for sizes in config.anchors.sizes]
    levels = [
        grid_anchors(cell, (height // stride, width // stride), (stride, stride), 0.5)
        for cell, stride in zip(cells, config.strides, strict=True)
    ]
    return torch.cat(levels).float()


def _frcnn(matcher: str, anchors: NDArray, objects: NDArray, device: str) -> Job:
    keep_freed_memory()
    candidates, boxes = (torch.tensor(part, device=device) for part in (anchors[None], objects))
    usable, valid = (
        torch.ones_like(part[..., 0], dtype=torch.bool) for part in (candidates, boxes)
    )
    layer = TargetLayer(RpnConfig(matcher=matcher), "model.rpn")
    return partial(layer.label, candidates, usable, GroundTruth(boxes, valid.long(), valid))


def _torchvision(anchors: NDArray, objects: NDArray, device: str) -> Job:
    candidates, boxes = (torch.tensor(part, device=device) for part in (anchors, objects[0]))
    matcher = Matcher(0.7, 0.3, allow_low_quality_matches=True)
    return lambda: matcher(box_iou(boxes, candidates))
