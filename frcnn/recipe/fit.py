"""The rules that fit a recipe to the data, the device and the time. docs/fitting.md lists them."""

import logging
import math
import re

import numpy as np

from frcnn.annotations import Annotations
from frcnn.config.model import ModelConfig
from frcnn.data.repeat_sampling import class_shares
from frcnn.recipe.anchors import SHAPES, fit_anchors
from frcnn.recipe.choices import Choices
from frcnn.recipe.length import LENGTHS, rate_factor
from frcnn.recipe.objects import Objects, sample_objects
from frcnn.recipe.tiers import FULL, SCRATCH, Machine, Tier, choose_tier, cpu_images_at_once

log = logging.getLogger(__name__)

SMALL_WINDOW_PIXELS = 320**2 // 2  # a batch has twice as many of these
LARGEST_WINDOW = 2048
MOST_ENLARGEMENT = 2.5
LIVE_NORM_BATCH = 4  # the fewest pictures at once that give usable statistics
POOR_COVERAGE = 0.8  # of objects with a good anchor
MANY_OBJECTS = 2000  # a backbone that learns quickly from fewer forgets what it knew
RARE = 0.3  # a class in fewer pictures than this share is repeated
PLAIN_RESNET = re.compile(r"resnet\d+d?(\..*)?")


def fit(choices: Choices, train: Annotations, machine: Machine, start: ModelConfig | None) -> None:
    """Offer a value for each key that the rules have a view on."""
    objects = sample_objects(train)
    tier = choose_tier(choices.config, machine, len(train), objects.shares_of_picture()[0])
    if start is None:
        _network(choices, tier)
    _picture_size(choices, tier, objects, start)
    if start is None:
        _pyramid(choices, tier, objects)
    _anchors(choices, objects, start)
    _windows(choices, tier, train, objects, machine)
    _repeats(choices, train)
    _counts(choices, tier, train)
    _prediction(choices, tier)
    if start is None:
        _normalisation(choices, tier, machine)
    _optimiser(choices, tier, train, machine, fine_tuning=start is not None)


def _network(choices: Choices, tier: Tier) -> None:
    if tier is SCRATCH:
        keys = {"model.backbone.pretrained": False}
        choices.offer(
            keys, "With no data.root, the run uses generated shapes and downloads nothing"
        )
    choices.offer(
        {
            "model.backbone.name": tier.backbone,
            "model.backbone.frozen_stride": tier.frozen_stride,
            "model.neck.channels": tier.channels,
            "model.roi.width": tier.head_width,
        },
        f"A network for {tier.name}",
    )
    choices.offer(
        {
            "model.neck.norm": "group",
            "model.rpn.box_loss": "l1",
            "model.roi.box_loss": "giou",
            "model.rpn.positive_iou": 0.5,
            "model.rpn.balance_objects": True,
            "model.roi.balance_objects": True,
            "model.roi.box_loss_weight": 1.5,
            "model.roi.iou_aware_scores": True,
            "model.roi.class_specific_boxes": False,
            "model.test.objectness_share": 0.3,
        },
        "Heads and losses that learn quickly",
    )


def _picture_size(
    choices: Choices, tier: Tier, objects: Objects, start: ModelConfig | None
) -> None:
    """As small as leaves small objects visible, since time goes with the number of pixels."""
    short_sides, long_sides = np.sort(objects.frames, 1).T
    usual_side = float(np.median(short_sides))
    small, large = objects.shares_of_picture()
    wanted = tier.small_side / small
    # Windows must hold the large objects, so where both kinds occur the small ones give way.
    side = min(wanted, max(wanted / 2, 1.25 * tier.whole_side / large))
    side = min(max(side, tier.least_side), MOST_ENLARGEMENT * usual_side)
    elongation = float(np.quantile(long_sides / short_sides, 0.9))
    side = _multiple_of_32(min(side, 4096 / math.sqrt(elongation)))
    if trained_at := choices.config.augment.short_sides:
        choices.offer({"model.input.short_side": max(trained_at)}, "The largest training size")
    elif not (start and 1 / 1.5 <= start.input.short_side / side <= 2):
        choices.offer(
            {"model.input.short_side": side},
            f"Small objects are {small * usual_side:.0f} px across, and become {small * side:.0f}",
        )
    side = choices.config.model.input.short_side
    if start and side == start.input.short_side:
        return  # the weights know this size
    choices.offer(
        {"model.input.long_side": min(16384, 32 * math.ceil(side * elongation / 32))},
        f"Nine pictures in ten are at most {elongation:.2f} times as long as they are wide",
    )


def _pyramid(choices: Choices, tier: Tier, objects: Objects) -> None:
    model = choices.config.model
    if model.neck.kind != "fpn":
        return
    small, large = objects.small_side(model.input), objects.large_side(model.input)
    usual = np.median(objects.sides(model.input).max(1))
    finest = 4 if small < 14 or (tier is FULL and small < 64) else 8
    # The last stage holds most of a backbone's weights, which a few large objects do not repay.
    coarsest = 16 if usual < 112 and large < 288 and not tier.last_stage else 32
    strides = [stride for stride in (4, 8, 16, 32) if finest <= stride <= coarsest]
    extra = int(large > 384)
    if "model.anchors.sizes" in choices.given:
        levels = len(model.anchors.sizes)
        if levels < len(model.strides):  # too few for the pyramid so far, so they say where it ends
            strides = [stride for stride in (4, 8, 16, 32) if stride >= finest][:levels]
            extra = int(levels > len(strides))
        if "model.backbone.strides" in choices.given:
            strides = list(model.backbone.strides)
        if levels != len(strides) + extra:
            return  # they are meant for the usual pyramid
    choices.offer(
        {
            "model.backbone.strides": strides,
            "model.neck.extra_levels": extra,
            "model.roi.canonical_size": 224 if tier is FULL else 112,
        },
        f"After resizing, most objects measure {small:.0f} to {large:.0f} px",
    )


def _anchors(choices: Choices, objects: Objects, start: ModelConfig | None) -> None:
    model = choices.config.model
    if "model.anchors.sizes" in choices.given:
        model.check()
    if start and objects.share_with_good_anchor(model) >= POOR_COVERAGE:
        return  # the weights know these anchors
    # A trained RPN has one output for each shape, so their number must stay.
    shapes = [(len(model.anchors.sizes[0]), len(model.anchors.ratios))] if start else SHAPES
    free = [key for key in ("sizes", "ratios") if f"model.anchors.{key}" not in choices.given]
    keys, share = fit_anchors(objects, model, shapes, free)
    choices.offer(
        {f"model.{key}": value for key, value in keys.items()},
        f"Anchors that fit {share:.0%} of the objects at IoU 0.5 or better",
    )
    if share < POOR_COVERAGE and not choices.quiet:
        log.warning(
            "Only %.0f%% of the objects have a good anchor. See model.anchors.sizes, "
            "model.backbone.strides and model.input.short_side.",
            100 * share,
        )


def _windows(
    choices: Choices, tier: Tier, train: Annotations, objects: Objects, machine: Machine
) -> None:
    """Nothing that can change a label's meaning: no hue shifts, and no upside-down pictures."""
    model = choices.config.model
    choices.offer(
        {"augment.scale_range": [0.6, 1.4], "augment.brightness": 0.2}, "Varied scale and light"
    )
    short, long = sorted(model.input.resized(*np.median(np.sort(train.sizes, 1), 0).tolist()))
    window, focus = [_multiple_of_32(long), _multiple_of_32(short)], 0.0
    if short * long > tier.whole_side**2:
        # Under the varied scale, large objects often fit a window somewhat less than their size.
        side = min(max(tier.window_side, 0.85 * objects.large_side(model.input)), LARGEST_WINDOW)
        window, focus = [_multiple_of_32(min(side, limit)) for limit in (long, short)], 0.9
    if model.rpn.border_margin is None:  # in a window, too few anchors would lie inside
        choices.offer(
            {"augment.crop": window, "augment.focus": focus, "augment.ignore_cut": 0.8},
            "Windows of one size"
            + ", mostly put on objects, since the pictures are large" * bool(focus),
        )
    pixels = math.prod(choices.config.augment.crop or (long, short))
    batch = tier.batch * (2 if tier is not FULL and pixels <= SMALL_WINDOW_PIXELS else 1)
    choices.offer(
        {"train.batch_size": max(batch, machine.ranks)},
        "Small batches give more updates in the same time",
    )


def _repeats(choices: Choices, train: Annotations) -> None:
    shares = class_shares(train)
    if (rarest := shares[shares > 0].min()) < RARE * shares.max():
        choices.offer(
            {"augment.repeat_threshold": round(RARE * float(shares.max()), 4)},
            f"The rarest class is in {rarest:.1%} of the pictures",
        )
    if choices.config.augment.focus:
        choices.offer(
            {"augment.repeat_crowded": True}, "One window shows little of a crowded picture"
        )


def _normalisation(choices: Choices, tier: Tier, machine: Machine) -> None:
    config = choices.config
    backbone, size, batch = config.model.backbone, config.model.input, config.train.batch_size
    pixels = math.prod(config.augment.crop or (size.short_side, size.long_side))
    fits = batch if machine.on_gpu else cpu_images_at_once(pixels, config.model.roi.samples, True)
    enough = machine.ranks == 1 and min(batch, config.train.micro_batch or fits) >= LIVE_NORM_BATCH
    if not backbone.pretrained:
        choices.offer(
            {"model.backbone.norm": "group", "model.backbone.frozen_stride": 0},
            "Random weights have nothing worth freezing",
        )
    elif enough and tier is not FULL and "resnet" in backbone.name:
        choices.offer(
            {"model.backbone.norm": "live"}, "Live batch statistics let a backbone adapt faster"
        )


def _counts(choices: Choices, tier: Tier, train: Annotations) -> None:
    counts = np.bincount(train.image_index[~train.ignore], minlength=len(train))
    usual, most = float(counts.mean()), int(counts.max())
    config = choices.config
    whole = config.model.input.short_side * config.model.input.long_side
    share = min(1.0, math.prod(config.augment.crop or (whole,)) / whole)
    rois = min(1024, max(tier.rois, 16 * math.ceil(usual * share * 7 / 16)))
    rois = choices.given.get("model.roi.samples", rois)
    proposals = max(300, 3 * tier.rois, 100 * math.ceil(most * 3 / 100))
    proposals = choices.given.get("model.rpn.test_top_n", proposals)
    # The second stage must meet in training proposals as poor as those that it is tested on.
    in_training = max(200, 3 * rois, 50 * math.ceil(proposals * share / 50))
    in_training = choices.given.get("model.rpn.train_top_n", in_training)
    choices.offer(
        {
            "model.roi.samples": rois,
            "model.roi.positive_fraction": 0.35,
            "model.rpn.samples": max(128, min(256, 2 * rois), rois),
            "model.rpn.train_pre_nms": 3 * in_training,
            "model.rpn.train_top_n": in_training,
            "model.rpn.test_pre_nms": 3 * proposals,
            "model.rpn.test_top_n": proposals,
            "model.test.max_detections": 100 * math.ceil(most / 100),
            "model.test.min_score": 0.01,
        },
        f"A picture holds {usual:.1f} objects on average and {most} at most",
    )


def _prediction(choices: Choices, tier: Tier) -> None:
    if tier.thorough_prediction:
        choices.offer({"model.test.nms": "soft"}, "Overlapping boxes lose score, but are kept")
    if not choices.config.augment.flip:
        choices.offer({"model.test.flip": False}, "Training shows no mirrored pictures")
    elif tier.thorough_prediction:
        choices.offer(
            {"model.test.flip": True},
            "A second look at the mirrored picture is more accurate, but doubles prediction time",
        )


def _optimiser(
    choices: Choices, tier: Tier, train: Annotations, machine: Machine, fine_tuning: bool
) -> None:
    # Muon's steps are large, so it needs statistics that follow the weights. A rate that was
    # given is taken to be AdamW's.
    backbone = choices.config.model.backbone
    adapts = backbone.norm == "live" and PLAIN_RESNET.fullmatch(backbone.name) and tier is not FULL
    muon = adapts and not fine_tuning and "optim.lr" not in choices.given
    choices.offer(
        {"optim.name": "muon" if muon else "adamw"}, "Short runs learn faster than under SGD"
    )
    config = choices.config
    name, batch = config.optim.name, config.train.batch_size
    # With frozen statistics, nothing takes up a change in the scale of a layer's output.
    most = 0.1 if backbone.norm == "frozen" else 0.25
    least = 0.15 if name == "muon" else 0.05
    backbone_factor = min(most, max(least, 0.25 * math.sqrt(len(train.boxes) / MANY_OBJECTS)))
    trained_head = fine_tuning or (backbone.pretrained and config.model.roi.head == "backbone")
    rate = (0.00125 * tier.batch if name == "sgd" else tier.lr) * rate_factor(
        name, batch / tier.batch
    )
    choices.offer(
        {
            "optim.lr": float(f"{rate / (4 if trained_head else 1):.3g}"),
            "optim.backbone_lr_factor": round(backbone_factor, 2) if backbone.pretrained else 1.0,
            "optim.weight_decay": 1e-4 if name == "sgd" else 0.05,
            "optim.decay_biases": False,
            "optim.schedule": "cosine",
            "optim.warmup_steps": 50 if tier is not FULL else 250,
            "optim.clip_norm": 10.0,
            "optim.ema": 0.998,
        },
        f"A rate for {name} at batch {batch}" + ", lowered for trained weights" * trained_head,
    )
    if not any(key in choices.given for key in LENGTHS):
        shortest, longest = (tier.batch * steps for steps in tier.steps)
        pictures = min(max(tier.epochs * len(train), shortest), longest)
        choices.offer(
            {"train.steps": math.ceil(pictures / batch)},
            f"No length was given: {pictures / len(train):.0f} passes over {len(train)} pictures",
        )
    if config.train.minutes and machine.fast_bf16 and not machine.on_gpu:
        choices.offer({"precision": "bf16"}, "Time is limited, and this processor has bf16")


def _multiple_of_32(side: float) -> int:
    return max(64, 32 * round(side / 32))
