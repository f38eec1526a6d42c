"""Training steps of a tiny model."""

import torch

from frcnn.config.run import RunConfig
from frcnn.config.section import parse
from frcnn.data.loader import Batch
from frcnn.engine.distributed import Ranks
from frcnn.engine.step import TrainingStep
from frcnn.models.detector import Detector
from frcnn.ops.resize import stack_on_canvas
from frcnn.structures import GroundTruth

CLASSES = 3
TINY = {
    "train.batch_size": 2,
    "precision": "fp32",
    "model.backbone.name": "test_resnet",
    "model.backbone.strides": [4, 8],
    "model.backbone.frozen_stride": 2,
    "model.neck.channels": 16,
    "model.neck.extra_levels": 0,
    "model.anchors.sizes": [[16], [32]],
    "model.rpn.train_pre_nms": 30,
    "model.rpn.train_top_n": 20,
    "model.rpn.samples": 16,
    "model.roi.samples": 8,
    "model.roi.pool_size": 3,
    "model.roi.width": 16,
    "model.roi.canonical_size": 64,
}


def run_config(settings):
    return parse(RunConfig, TINY | settings)


def training_step(settings, device="cpu"):
    """The same weights each time. Anchors' scores lie far apart, so rounding reorders none."""
    config = run_config(settings)
    torch.manual_seed(0)
    detector = Detector(config.model, CLASSES)
    for layer in (*detector.rpn.convs, detector.rpn.logits):
        layer.weight.data *= 10
    return TrainingStep(detector, config, Ranks(torch.device(device)))


def batch(count, seed=0, canvas=(64, 96)):
    """Noise, with two objects, a crowd and an empty slot on each picture."""
    generator = torch.Generator().manual_seed(seed)
    pictures = torch.randint(256, (count, 60, 90, 3), generator=generator, dtype=torch.uint8)
    corners, sides = 25 * torch.rand(2, count, 4, 2, generator=generator)
    slots = torch.arange(4).repeat(count, 1)
    boxes = torch.cat([corners, corners + sides + 10], -1)
    truth = GroundTruth(boxes, slots % CLASSES, slots < 3, slots == 2)
    images = stack_on_canvas(list(pictures), canvas)
    return Batch(images, truth, seed + torch.arange(count), torch.ones(count, dtype=torch.bool), [])
