"""The target layer, rule by rule as docs/method.md gives it."""

import math

import pytest
import torch
from torch.testing import assert_close

from frcnn.cli.compose import Library
from frcnn.config.model import RoiConfig, RpnConfig, TargetConfig
from frcnn.config.run import RunConfig
from frcnn.config.section import key_types, parse, updated
from frcnn.errors import UserError
from frcnn.models.anchor_grid import AnchorGrid
from frcnn.models.detector import Detector
from frcnn.models.targets import TargetLayer, objects_without_positive
from frcnn.ops.feature_table import FeatureTable
from frcnn.ops.sampling import uniform_noise
from frcnn.structures import IGNORED, NEGATIVE, POSITIVE
from tests.models.cases import batch_of, detector_of, truth_of, with_crowd
from tests.reference import targets as plain

MATCHERS = ["max_iou", "greedy"]
STAGES = {"rpn": RpnConfig(), "roi": RoiConfig()}
BOOK_OBJECTS = [(0.10, 0.08, 0.52, 0.92, 0), (0.55, 0.20, 0.90, 0.88, 1)]
BOOK_ANCHORS = [
    (0.00, 0.10, 0.20, 0.30),
    (0.15, 0.20, 0.40, 0.40),
    (0.63, 0.05, 0.88, 0.98),
    (0.66, 0.45, 0.80, 0.80),
    (0.57, 0.30, 0.92, 0.90),
]
SQUARE = (0, 0, 100, 100, 0)
FAR = (500, 500, 510, 510)


def slab(height):
    """Its IoU with SQUARE is `height` per cent."""
    return (0, 0, 100, height)


def run(candidates, objects, stage="rpn", usable=None, **settings):
    """The layer, the match and the targets of one image. Earlier candidates are drawn first."""
    layer = TargetLayer(updated(STAGES[stage], settings), f"model.{stage}")
    boxes = torch.tensor([candidates], dtype=torch.float64)
    truth = truth_of([objects], torch.float64)
    match = layer.label(boxes, torch.tensor([usable or [True] * len(candidates)]), truth)
    noise = torch.linspace(0.9, 0, len(candidates))[None]
    return layer, match, layer.sample(boxes, match, truth, noise)


def states(*arguments, **settings):
    return run(*arguments, **settings)[1].state[0].tolist()


@pytest.mark.parametrize("stage", STAGES)
def test_the_books_example_under_the_greedy_matcher(stage):
    settings = {"matcher": "greedy", "positive_iou": 0.5, "delta_weights": (10, 10, 5, 5)}
    *_, targets = run(BOOK_ANCHORS, BOOK_OBJECTS, stage, **settings)
    order = targets.index[targets.valid].argsort()
    assert targets.labels[0, order].tolist() == [0, 1, 2, 0, 2]
    assert targets.inside_weights[0, order].tolist() == [0, 1, 1, 0, 1]
    offsets = [
        [0, 0, 0, 0],
        [1.4, 10.0, 2.593969, 7.175423],
        [-1.2, 0.268817, 1.682361, -1.565459],
        [0, 0, 0, 0],
        [-0.571429, -1.0, 0, 0.625816],
    ]
    assert_close(targets.deltas[0, order].float(), torch.tensor(offsets), rtol=0, atol=1e-5)


def test_the_books_example_under_the_papers_rule():
    assert states(BOOK_ANCHORS, BOOK_OBJECTS) == [NEGATIVE, POSITIVE, IGNORED, NEGATIVE, POSITIVE]


def test_the_thresholds_of_each_stage():
    found = states([slab(height) for height in (29, 30, 69, 70, 100)], [SQUARE])
    assert found == [NEGATIVE, IGNORED, IGNORED, POSITIVE, POSITIVE]
    assert states([slab(49), slab(50)], [SQUARE], "roi") == [NEGATIVE, POSITIVE]
    assert states([slab(49)], [SQUARE], "roi") == [NEGATIVE]


def test_an_objects_best_anchors_are_positive_with_ties_even_below_the_negative_threshold():
    found = states([slab(10), (0, 0, 10, 100), slab(9)], [SQUARE])
    assert found == [POSITIVE, POSITIVE, NEGATIVE]


def test_an_anchor_made_positive_by_one_object_still_learns_its_own_best():
    small = (0, 0, 10, 10, 1)
    _, match, targets = run([slab(60), slab(100)], [small, SQUARE])
    assert (match.state.tolist(), match.gt_index.tolist()) == ([[POSITIVE] * 2], [[1, 1]])
    assert targets.labels[targets.valid].tolist() == [1, 1]
    assert objects_without_positive(match, truth_of([[small, SQUARE]])) == 1


@pytest.mark.parametrize("matcher", MATCHERS)
@pytest.mark.parametrize("objects", [[], [(*FAR, 0)]], ids=["none", "overlapping nothing"])
def test_no_positives_without_overlap(matcher, objects):
    assert states([slab(10), slab(90)], objects, matcher=matcher) == [NEGATIVE] * 2


@pytest.mark.parametrize("matcher", MATCHERS)
def test_the_inside_filter_comes_before_matching(matcher):
    found = states([slab(100), slab(20)], [SQUARE], usable=[False, True], matcher=matcher)
    assert found == [IGNORED, POSITIVE]


@pytest.mark.parametrize("matcher", MATCHERS)
@pytest.mark.parametrize("stage", STAGES)
def test_a_crowd_is_neither_object_nor_background(stage, matcher):
    crowd, person = (0, 0, 100, 100, -1), (0, 0, 10, 10, 0)
    candidates = [slab(100), (91, 0, 107, 10), (92, 0, 108, 10), person[:4]]
    found = states(candidates, [crowd, person], stage, matcher=matcher)
    assert found == [IGNORED, IGNORED, NEGATIVE, POSITIVE]


@pytest.mark.parametrize(
    ("stage", "present", "drawn"),
    [
        ("rpn", (300, 300), (128, 128)),
        ("rpn", (5, 300), (5, 251)),
        ("rpn", (300, 2), (128, 2)),
        ("roi", (300, 600), (128, 384)),
    ],
)
def test_the_sample_and_its_weights(stage, present, drawn):
    candidates = [FAR] * present[1] + [slab(90)] * present[0]
    *_, targets = run(candidates, [SQUARE], stage)
    spare = [0] * (STAGES[stage].samples - sum(drawn))
    assert len(targets.index[targets.valid].unique()) == sum(drawn)
    assert targets.labels[0].tolist() == [1] * drawn[0] + [0] * drawn[1] + spare
    assert targets.inside_weights[0].tolist() == targets.labels[0].tolist()
    assert targets.outside_weights[0].tolist() == [1 / sum(drawn)] * sum(drawn) + spare
    assert not targets.deltas[targets.labels == 0].any()


def test_the_inside_weight_acts_before_smooth_l1_and_the_others_after():
    settings = {"inside_weight": 2, "box_loss_weight": 3, "smooth_l1_beta": 1}
    layer, _, targets = run([slab(100), FAR, FAR, FAR], [SQUARE], **settings)
    deltas = torch.tensor([0.25, -2.0, 0.0, 0.0]).expand_as(targets.deltas)
    expected = 3 * (0.5 * (2 * 0.25) ** 2 + (2 * 2.0 - 0.5)) / 4
    assert layer.box_loss(deltas, targets).item() == pytest.approx(expected)


def test_cross_entropy_is_a_mean_over_each_images_own_sample():
    detector = detector_of({"rpn.samples": 10_000, "roi.samples": 100})
    for layer in (detector.rpn.logits, detector.roi_heads.heads[0].logits):
        torch.nn.init.zeros_(layer.weight)
    losses, counts = detector.losses(*batch_of())
    assert counts["negative_anchors"].unique().numel() == 2 and counts["negative_rois"].max() < 75
    assert_close(losses["rpn_class"], torch.full((2,), math.log(2)))
    assert_close(losses["roi_class"], torch.full((2,), math.log(layer.out_features)))


def test_balanced_objects_share_the_positives_weight_equally():
    candidates = [slab(100), slab(90), slab(80), FAR, slab(5)]
    *_, targets = run(candidates, [SQUARE, (*FAR, 1)], balance_objects=True)
    weights = targets.outside_weights[0, targets.index[targets.valid].argsort()]
    assert weights.tolist() == pytest.approx([0.4 / 3] * 3 + [0.4, 0.2])


@pytest.mark.parametrize(("balance", "share"), [(False, 0.1), (True, 0.5)])
def test_balanced_objects_are_drawn_equally_often(balance, share):
    images, settings = 2000, {"samples": 2, "balance_objects": balance}
    layer = TargetLayer(updated(RpnConfig(), settings), "model.rpn")
    boxes = torch.tensor([[slab(100)] * 9 + [FAR, slab(5)]] * images).float()
    truth = truth_of([[SQUARE, (*FAR, 1)]] * images)
    match = layer.label(boxes, torch.ones(images, 11, dtype=torch.bool), truth)
    targets = layer.sample(boxes, match, truth, uniform_noise(torch.arange(images), 0, 11))
    assert (targets.labels == 2).sum() / images == pytest.approx(share, abs=0.03)


def test_vgg16_has_16650_anchors_and_the_plain_versions_targets():
    config = parse(RunConfig, Library().recipe({"experiment": "voc07_vgg16"})).model
    with torch.device("meta"):
        detector = Detector(config, 20)
        canvas = config.input.canvas(*config.input.resized(375, 500))
        shape = detector.features(torch.empty(2, 3, *canvas)).maps()[0].shape[2:]
    assert (canvas, shape) == ((600, 800), (37, 50))

    sizes, seeds = torch.tensor([[600, 800], [450, 700]]), torch.tensor([3, 4])
    table = FeatureTable.of([torch.empty(2, 1, *shape)], config.strides)
    anchors = AnchorGrid(config.anchors)(table, canvas, sizes)
    assert len(anchors.boxes) == 16_650
    assert_close(anchors.boxes, plain.anchors(37, 50, 16, (128, 256, 512), (0.5, 1, 2)).float())

    large, small = [(51, 83, 333, 402, 0), (395, 125, 690, 377, 1)], [(603, 21, 661, 95, 2)]
    truth = truth_of([large + small, large], torch.float64)
    anchors = anchors._replace(boxes=anchors.boxes.double())
    _, targets = detector.rpn.targets(anchors, sizes, truth, seeds)
    for image, noise in enumerate(uniform_noise(seeds, 0, 16_650)):
        objects = truth.boxes[image, truth.valid[image]]
        expected = plain.rpn_targets(
            anchors.boxes, sizes[image].tolist(), objects, noise, config.rpn
        )
        assert sorted(targets.index[image].tolist()) == sorted(expected) and len(expected) == 256
        columns = zip(*(expected[index] for index in targets.index[image].tolist()), strict=True)
        found = (targets.labels > 0).double(), *targets[4:7]
        for ours, theirs in zip(found, columns, strict=True):
            assert_close(ours[image], torch.tensor(theirs, dtype=torch.float64))


def test_anchors_centred_on_padding_are_not_labelled():
    detector, (images, truth, seeds) = detector_of(), batch_of()
    anchors = detector.first_stage(images).anchors
    match, _ = detector.rpn.targets(anchors, images.sizes, truth, seeds)
    x, y = (anchors.boxes[:, :2] + anchors.boxes[:, 2:]).T.div(2).round()
    on_padding = (x >= 100) | (y >= 80)
    assert (match.state[1, on_padding] == IGNORED).all()
    assert (match.state[1, ~on_padding] != IGNORED).float().mean() > 0.8


def outcome(settings):
    images, truth, seeds = batch_of()
    detector = detector_of(
        {"rpn.samples": 256, "rpn.train_top_n": 300, "roi.samples": 48} | settings
    )
    with torch.no_grad():
        losses, counts = detector.losses(images, with_crowd(truth), seeds)
    return {name: values.tolist() for name, values in (losses | counts).items()}


@pytest.fixture(scope="module")
def usual_outcome():
    assert outcome({}) == outcome({})
    return outcome({})


CHANGES = {  # for the RPN and for the second stage
    "matcher": ("greedy", "greedy"),
    "positive_iou": (0.4, 0.9),
    "negative_iou": (0.05, 0.05),
    "best_is_positive": (False, True),
    "ignore_overlap": (1.0, 1.0),
    "samples": (64, 8),
    "positive_fraction": (0.01, 0.03),
    "balance_objects": (True, True),
    "delta_weights": ((2, 2, 2, 2),) * 2,
    "inside_weight": (2.0, 2.0),
    "box_loss": ("giou", "giou"),
    "smooth_l1_beta": (1.0, 1.0),
    "box_loss_weight": (10.0, 10.0),
}
# Each object is its own best candidate in the second stage, where these act as tested below.
SETTLED_BY_THE_OBJECTS = {"roi.matcher", "roi.best_is_positive"}
EVERY_KEY = {
    f"{stage}.{key}": value
    for key in CHANGES
    for stage, value in zip(STAGES, CHANGES[key], strict=True)
    if f"{stage}.{key}" not in SETTLED_BY_THE_OBJECTS
} | {"rpn.border_margin": 0}


def test_no_key_is_left_untried():
    assert set(CHANGES) == set(key_types(TargetConfig))


@pytest.mark.parametrize("key", EVERY_KEY)
def test_each_key_changes_its_stages_losses(key, usual_outcome):
    found = outcome({key: EVERY_KEY[key]})
    changed = {name[:3] for name in found if found[name] != usual_outcome[name]}
    assert key[:3] in changed
    assert key.startswith("rpn") or "rpn" not in changed


def test_the_second_stages_matcher_keys():
    strict = {"roi.negative_iou": 0.05}
    assert outcome(strict | {"roi.matcher": "greedy"})["roi_class"] != outcome(strict)["roi_class"]
    assert states([slab(40)], [SQUARE], "roi", best_is_positive=True) == [POSITIVE]


@pytest.mark.parametrize("key", ["rpn.matcher", "roi.box_loss"])
def test_an_unknown_word_lists_the_known_ones(key):
    with pytest.raises(UserError, match=f"model.{key}=best is not known. Choose from "):
        detector_of({key: "best"})
