"""Small detectors and batches."""

import numpy as np
import torch

from frcnn.config.model import ModelConfig
from frcnn.config.section import parse
from frcnn.data.synthetic import CLASSES, Scene, draw_scene
from frcnn.models.detector import Detector
from frcnn.ops.resize import stack_on_canvas
from frcnn.structures import GroundTruth
from tests.tiny_models import ONE_MAP

FEW_BOXES = {
    "rpn.train_pre_nms": 100,
    "rpn.train_top_n": 60,
    "rpn.test_pre_nms": 50,
    "rpn.test_top_n": 20,
    "roi.samples": 16,
}
SMALL = FEW_BOXES | {
    "backbone.name": "test_resnet",
    "neck.channels": 16,
    "anchors.sizes": [[16], [32], [64], [96], [128]],
    "rpn.samples": 32,
    "roi.width": 32,
}
# Between them these take every branch of the model, as changes to SMALL.
VARIANTS = {
    "fpn": {},
    "greedy": {"rpn.matcher": "greedy", "roi.matcher": "greedy", "roi.box_loss": "ciou"},
    "vgg": ONE_MAP | {"rpn.border_margin": 0, "roi.pooler": "pool", "roi.dropout": 0.5},
    "c4": ONE_MAP | {"roi.head": "backbone", "roi.pool_size": 4, "roi.pool_samples": 0},
    "v2": {"neck.norm": "live", "rpn.convs": 2, "roi.convs": 1, "roi.norm": "live"},
    "cascade": {"roi.cascade_ious": [0.6, 0.7], "roi.class_specific_boxes": False},
    "dynamic": {"roi.dynamic": True, "roi.iou_aware_scores": True, "test.nms": "soft"},
}


def detector_of(settings=None, classes=CLASSES, base=SMALL):
    """The same random weights whenever the architecture is the same."""
    torch.manual_seed(0)
    return Detector(parse(ModelConfig, base | (settings or {})), len(classes))


def opinionated(detector):
    """Heads start near zero, where all scores tie and no box moves."""
    for name, weight in detector.named_parameters():
        if name.endswith(("logits.weight", "deltas.weight")) or name.startswith("rpn.convs"):
            weight.data *= 20
    return detector


def batch_of(sizes=((96, 128), (80, 100)), objects=(2, 5), canvas=None, dtype=torch.float32):
    """Images, truth and seeds: generated shapes on pictures of these sizes."""
    scenes = [
        draw_scene(Scene(*size, objects=objects), np.random.default_rng(number))
        for number, size in enumerate(sizes)
    ]
    canvas = canvas or ModelConfig().input.canvas(*np.max(sizes, 0).tolist())
    images = stack_on_canvas([torch.from_numpy(np.array(scene[0])) for scene in scenes], canvas)
    rows = [[(x, y, x + w, y + h, label) for label, (x, y, w, h) in scene[1]] for scene in scenes]
    return images, truth_of(rows, dtype), torch.arange(len(sizes)) + 7


def truth_of(rows, dtype=torch.float32):
    """From each image's list of (left, top, right, bottom, class). Class -1 is a crowd."""
    table = torch.zeros(len(rows), max(1, *map(len, rows)), 5, dtype=dtype)
    valid = torch.zeros(table.shape[:2], dtype=torch.bool)
    for image, objects in enumerate(rows):
        table[image, : len(objects)] = torch.tensor(objects, dtype=dtype).view(-1, 5)
        valid[image, : len(objects)] = True
    ignore = table[..., 4] < 0
    labels = table[..., 4].long().clamp(min=0)
    return GroundTruth(table[..., :4], labels, valid, ignore if ignore.any() else None)


def with_crowd(truth):
    """The same objects, and a crowd in the top left of each picture."""
    crowds = truth_of([[(0, 0, 60, 50, -1)]] * len(truth.boxes), truth.boxes.dtype)
    truth = truth._replace(ignore=torch.zeros_like(truth.valid))
    return GroundTruth(*(torch.cat(pair, 1) for pair in zip(truth, crowds, strict=True)))


def random_boxes(*shape, extent=100, whole=False):
    """Whole coordinates on a small `extent` give many ties."""
    corner, side = torch.rand(2, *shape, 2, dtype=torch.float64) * extent / 2
    boxes = torch.cat([corner, corner + side + 1], -1)
    return boxes.floor() if whole else boxes


def gradients_of(detector, *batch):
    """The losses, counts and gradients of one step."""
    detector.zero_grad()
    losses, counts = detector.train().losses(*batch)
    sum(losses.values()).mean().backward()
    learning = {name: p.grad for name, p in detector.named_parameters() if p.requires_grad}
    return losses, counts, learning
