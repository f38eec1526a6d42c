"""The cascade, Dynamic R-CNN, IoU-aware scores and dropout."""

import math

import pytest
import torch
from torch.testing import assert_close

from frcnn.config.model import RoiConfig
from frcnn.models.box_head import MlpTrunk
from frcnn.models.dynamic import DynamicThresholds
from frcnn.models.roi_heads import stage_configs
from frcnn.structures import Detections, Targets
from tests.models.cases import VARIANTS, batch_of, detector_of, truth_of

SQUARE = truth_of([[(0, 0, 50, 50, 0)]])


def second_stage(settings, proposals):
    """Heads that answer with their biases, and the arguments that they take."""
    detector, (images, *_) = detector_of(settings, classes=["only"]), batch_of([(96, 128)])
    for head in detector.roi_heads.heads:
        torch.nn.init.zeros_(head.logits.weight)
        torch.nn.init.zeros_(head.deltas.weight)
    ones = torch.ones(1, len(proposals))
    given = Detections(torch.tensor([proposals]).float(), ones, ones.long(), ones.bool())
    return detector.roi_heads, (detector.first_stage(images).table, given, images.sizes)


def test_a_cascades_stages_have_the_papers_thresholds_and_weights():
    stages = stage_configs(RoiConfig(cascade_ious=(0.6, 0.7)))
    assert [(stage.positive_iou, stage.negative_iou) for stage in stages] == [
        (iou, iou) for iou in (0.5, 0.6, 0.7)
    ]
    assert [stage.delta_weights for stage in stages] == [
        (10, 10, 5, 5),
        (20, 20, 10, 10),
        (30, 30, 15, 15),
    ]


@torch.no_grad()
def test_a_cascade_refines_boxes_in_turn_and_averages_scores():
    heads, arguments = second_stage(VARIANTS["cascade"], [(10, 10, 30, 30)])
    for head, odds in zip(heads.heads, (1, 3, 9), strict=True):
        head.logits.bias[1], head.deltas.bias[0] = math.log(odds), 3.0
    scores, boxes = heads(*arguments)
    shift = 20 * (3 / 10 + 3 / 20 + 3 / 30)
    assert scores.item() == pytest.approx((0.5 + 0.75 + 0.9) / 3)
    assert boxes.flatten().tolist() == pytest.approx([10 + shift, 10, 30 + shift, 30])


@torch.no_grad()
def test_each_stage_labels_by_its_own_threshold_and_counts_half_as_much():
    heads, arguments = second_stage(VARIANTS["cascade"], [(0, 0, 50, 28), (0, 0, 50, 33)])
    for head in heads.heads:
        head.logits.bias[1] = math.log(3)
    losses, _ = heads.losses(*arguments, SQUARE, torch.tensor([0]))
    # The proposals have IoUs 0.56 and 0.66, and the object joins them once in each stage.
    stages = [(p * -math.log(0.75) + (3 - p) * -math.log(0.25)) / 3 for p in (3, 2, 1)]
    assert losses["roi_class"].item() == pytest.approx(stages[0] + stages[1] / 2 + stages[2] / 4)


def test_an_iou_aware_score_is_at_its_best_when_it_equals_the_iou():
    heads, arguments = second_stage({"roi.iou_aware_scores": True}, [(0, 0, 50, 30)])
    bias = heads.heads[0].logits.bias
    bias.data[1] = math.log(0.8 / 0.2)  # the mean of the proposal's 0.6 and the object's 1
    heads.losses(*arguments, SQUARE, torch.tensor([0]))[0]["roi_class"].backward()
    assert_close(bias.grad, torch.zeros(2))


def observed(dynamic, iou, offset, positives=30):
    """The totals of an image whose 75th best IoU and 10th smallest offset are those given."""
    ious = torch.tensor([[0.99] * 74 + [iou] + [0.0] * 25])
    offsets = torch.tensor([0.0] * 9 + [-offset] + [9.0] * 20 + [0.0] * 10)
    labels = (torch.arange(40) < positives).long()[None]
    targets = Targets(*[None] * 8)._replace(
        labels=labels, deltas=offsets.view(1, -1, 1).repeat(1, 1, 4)
    )
    return {name: values.sum() for name, values in dynamic.observe(ious, targets).items()}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(0.6, 0.2), (0.6, 0.9), (0.9, 0.3)], (0.7, 0.3)),  # the mean and the median
        ([(0.1, 5.0)] * 3, (0.4, 1.0)),  # never looser than configured
        ([(0.8, 0.5), (0.0, 0.0, 0), (0.6, 0.5)], (0.7, 0.5)),  # an empty step is left out
        ([(0.0, 0.0, 0)] * 3, (0.4, 1.0)),
    ],
)
def test_dynamic_thresholds_follow_the_proposals(steps, expected):
    dynamic = DynamicThresholds(RoiConfig(positive_iou=0.4, smooth_l1_beta=1.0, dynamic_interval=3))
    for step, values in enumerate(steps):
        assert (dynamic.iou.item(), dynamic.beta.item()) == pytest.approx((0.4, 1.0))
        dynamic.update(step, observed(dynamic, *values))
    assert (dynamic.iou.item(), dynamic.beta.item()) == pytest.approx(expected)


@torch.no_grad()
def test_dynamic_thresholds_act_as_configured_ones_would():
    proposals, seeds = [(0, 0, 50, 28), (0, 0, 50, 40), (0, 0, 49.5, 50)], torch.tensor([0])
    heads, arguments = second_stage({"roi.dynamic": True}, proposals)
    heads.dynamic.iou.fill_(0.7)
    heads.dynamic.beta.fill_(0.02)
    settings = {"roi.positive_iou": 0.7, "roi.negative_iou": 0.7, "roi.smooth_l1_beta": 0.02}
    fixed, _ = second_stage(settings, proposals)
    losses, counts = heads.losses(*arguments, SQUARE, seeds)
    assert (counts["positive_rois"], counts["negative_rois"]) == (3, 1)
    assert_close(losses, fixed.losses(*arguments, SQUARE, seeds)[0])


@torch.no_grad()
def test_dropout_keeps_the_mean_and_follows_the_seed():
    trunk = MlpTrunk(RoiConfig(layers=1, width=4000, pool_size=1, dropout=0.25), 1)
    trunk.layers[0].bias.fill_(1)
    pooled = torch.zeros(3, 1, 1, 1)
    found = trunk(pooled, torch.tensor([5, 6, 5]))
    assert found.unique().tolist() == pytest.approx([0, 4 / 3])
    assert found.mean().item() == pytest.approx(1, abs=0.03)
    assert torch.equal(found[0], found[2]) and not torch.equal(found[0], found[1])
    assert (trunk.eval()(pooled, torch.tensor([5, 6, 5])) == 1).all()
