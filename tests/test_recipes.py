"""The recipes of configs/experiment against the settings that their authors published."""

import logging

import pytest

from frcnn.cli.compose import Library
from frcnn.config.run import Request
from frcnn.config.section import to_flat
from frcnn.data.sources import Picture, gather
from frcnn.recipe.resolve import resolve
from frcnn.recipe.tiers import Machine

RECIPES = (
    "voc07_vgg16",
    "voc0712_r50_c4",
    "coco_r50_fpn_1x",
    "coco_torchvision_v1",
    "coco_torchvision_v2",
)
IMAGES = 6400
ONE_A_LEVEL = [[32], [64], [128], [256], [512]]
COMMON = {
    "model.anchors.ratios": [0.5, 1, 2],
    "model.rpn.matcher": "max_iou",
    "model.rpn.positive_iou": 0.7,
    "model.rpn.negative_iou": 0.3,
    "model.rpn.samples": 256,
    "model.rpn.positive_fraction": 0.5,
    "model.rpn.delta_weights": [1, 1, 1, 1],
    "model.rpn.box_loss_weight": 1,
    "model.rpn.nms_iou": 0.7,
    "model.roi.positive_iou": 0.5,
    "model.roi.positive_fraction": 0.25,
    "model.roi.delta_weights": [10, 10, 5, 5],
    "model.test.min_score": 0.05,
    "model.test.max_detections": 100,
    "augment.flip": 0.5,
    "augment.brightness": 0,
    "optim.name": "sgd",
    "optim.momentum": 0.9,
    "optim.schedule": "step",
    "optim.ema": 0,
    "data.holdout": 0,
    "train.keep": "last",
}
# One column for each of RECIPES; ... where a key plays no part.
TABLE = {
    "data.train": ("2007_trainval", "2007_trainval+2012_trainval", *["train2017"] * 3),
    "augment.short_sides": ([], [*range(480, 801, 32)], [*range(640, 801, 32)], [], [1024]),
    "augment.long_side": (None, None, None, None, 1024),
    "augment.scale_range": (*[[1, 1]] * 4, [0.1, 2]),
    "augment.crop": (None, None, None, None, [1024, 1024]),
    "model.input.short_side": (600, 800, 800, 800, 800),
    "model.input.long_side": (1000, 1333, 1333, 1333, 1333),
    "model.backbone.name": ("vgg16.tv_in1k", *["resnet50.tv_in1k"] * 4),
    "model.backbone.pretrained": (True, True, True, True, False),
    "model.backbone.frozen_stride": (2, 4, 4, 4, 0),
    "model.backbone.norm": (..., "frozen", "frozen", "frozen", "sync"),
    "model.neck.kind": ("none", "none", "fpn", "fpn", "fpn"),
    "model.neck.norm": (..., ..., "none", "none", "sync"),
    "model.anchors.sizes": ([[128, 256, 512]], [[32, 64, 128, 256, 512]], *[ONE_A_LEVEL] * 3),
    "model.anchors.grid": ("centred", "centred", "centred", "torchvision", "torchvision"),
    "model.rpn.border_margin": (0, None, None, None, None),
    "model.rpn.train_pre_nms": (12000, 12000, 2000, 2000, 2000),
    "model.rpn.train_top_n": (2000, 2000, 1000, 2000, 2000),
    "model.rpn.test_pre_nms": (6000, 6000, 1000, 1000, 1000),
    "model.rpn.test_top_n": (300, 1000, 1000, 1000, 1000),
    "model.rpn.min_size": (16, 0, 0, 0.001, 0.001),
    "model.rpn.convs": (1, 1, 1, 1, 2),
    "model.rpn.smooth_l1_beta": (1 / 9, 0, 0, 1 / 9, 1 / 9),
    "model.roi.smooth_l1_beta": (1, 0, 0, 1 / 9, 1 / 9),
    "model.roi.samples": (128, 512, 512, 512, 512),
    "model.roi.pooler": ("pool", "align", "align", "align", "align"),
    "model.roi.pool_size": (7, 14, 7, 7, 7),
    "model.roi.aligned": (..., True, True, False, False),
    "model.roi.pool_samples": (..., 0, 0, 2, 2),
    "model.roi.head": ("backbone", "backbone", "mlp", "mlp", "mlp"),
    "model.roi.convs": (0, ..., 0, 0, 4),
    "model.roi.norm": (..., ..., ..., ..., "sync"),
    "model.roi.layers": (2, ..., 2, 2, 1),
    "model.roi.width": (4096, ..., 1024, 1024, 1024),
    "model.roi.dropout": (0.5, ..., 0, 0, 0),
    "model.test.nms_iou": (0.3, 0.5, 0.5, 0.5, 0.5),
    "train.batch_size": (2, 16, 16, 16, 64),
    "optim.lr": (0.001, 0.02, 0.02, 0.02, 0.1),
    "optim.bias_lr_factor": (2, 1, 1, 1, 1),
    "optim.weight_decay": (5e-4, 1e-4, 1e-4, 1e-4, 4e-5),
    "optim.decay_norms": (..., False, False, True, True),
    "optim.warmup_steps": (0, 100, 1000, 1000, 1000),
}


def resolved(experiment, **typed):
    pictures = [Picture(f"{number}.jpg", "", (375, 500)) for number in range(IMAGES)]
    pictures[0].add("cat", (0, 0, 100, 100))
    typed = {key.replace("__", "."): value for key, value in typed.items()}
    request = Request(Library().recipe({"experiment": experiment}), typed, "unused")
    return resolve(request, gather(pictures, {1: "cat"}).annotations, None, Machine(False, 2))


def schedule(config):
    """The length and the drops, in steps."""
    return config.train.steps, [round(share * config.train.steps) for share in config.optim.drops]


@pytest.mark.parametrize("name", RECIPES)
def test_values(name):
    column = {key: row[RECIPES.index(name)] for key, row in TABLE.items()}
    expected = {key: value for key, value in (COMMON | column).items() if value is not ...}
    found = to_flat(resolved(name))
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "unit", "length", "drops"),
    [
        ("voc07_vgg16", 1000, 70, [50]),
        ("voc0712_r50_c4", 1000, 18, [12, 16]),
        ("coco_r50_fpn_1x", 1000, 90, [60, 80]),
        ("coco_r50_fpn_3x", 1000, 270, [210, 250]),
        ("coco_r50_fpn_best", 1000, 90, [60, 80]),
        ("coco_torchvision_v1", IMAGES // 16, 26, [16, 22]),
        ("coco_torchvision_v2", IMAGES // 64, 400, [352, 384]),
    ],
)
def test_lengths_and_drops(name, unit, length, drops):
    assert schedule(resolved(name)) == (length * unit, [drop * unit for drop in drops])


def test_3x_differs_from_1x_in_its_schedule_alone():
    short, long = (to_flat(resolved(f"coco_r50_fpn_{name}")) for name in ("1x", "3x"))
    assert {key for key in short if short[key] != long[key]} == {"train.steps", "optim.drops"}


@pytest.mark.parametrize(
    ("name", "rate", "warmup", "steps"),
    [
        ("coco_r50_fpn_1x", 0.005, 4000, (360_000, [240_000, 320_000])),
        ("coco_r50_fpn_best", 1e-4, 4000, (360_000, [240_000, 320_000])),  # AdamW: the root
        ("coco_torchvision_v1", 0.005, 4000, (26 * 1600, [16 * 1600, 22 * 1600])),
    ],
)
def test_another_batch_size_rescales_rate_and_schedule(name, rate, warmup, steps, caplog):
    with caplog.at_level(logging.INFO, "frcnn"):
        config = resolved(name, train__batch_size=4)
    assert (config.optim.lr, config.optim.warmup_steps, schedule(config)) == (rate, warmup, steps)
    assert f"optim.lr={rate}" in caplog.text


def test_a_value_that_the_user_gave_is_never_rescaled():
    config = resolved("coco_r50_fpn_1x", train__batch_size=4, optim__lr=0.01, train__steps=3600)
    assert (config.optim.lr, config.optim.warmup_steps) == (0.01, 40)
    assert schedule(config) == (3600, [2400, 3200])
