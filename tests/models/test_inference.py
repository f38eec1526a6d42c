"""Proposals, final detections, and testing on several views."""

import pytest
import torch
from torch.testing import assert_close

from frcnn.config.model import InferenceConfig, InputConfig, RpnConfig
from frcnn.models.anchor_grid import Anchors
from frcnn.models.postprocess import select_detections
from frcnn.models.proposals import propose
from frcnn.models.views import View, extra_views
from frcnn.ops.boxes import clip, mirror
from tests.models.cases import batch_of, detector_of, opinionated, random_boxes
from tests.reference import inference as plain


def assert_holds(found, image, expected):
    """`expected` lists (score, box, class). Valid slots come first."""
    slots = found.valid.shape[1]
    assert found.valid[image].tolist() == [slot < len(expected) for slot in range(slots)]
    for slot, (score, box, label) in enumerate(expected):
        assert_close((found.scores[image, slot], found.boxes[image, slot]), (score, box))
        assert found.labels[image, slot] == label


@pytest.mark.parametrize("seed", range(8))
def test_proposals_equal_the_plain_version(seed):
    torch.manual_seed(seed)
    pre_nms, top_n = torch.randint(1, 50, (2,)).tolist()
    config = RpnConfig(
        test_pre_nms=pre_nms, test_top_n=top_n, nms_iou=0.4, min_size=1 + seed, min_score=seed / 20
    )
    sizes, counts = torch.tensor([[60, 90], [70, 40]]), [60, 15, 4]
    anchors = Anchors(random_boxes(79), counts, torch.rand(2, 79) < 0.8)
    logits, deltas = torch.randn(2, 79).double(), 0.5 * torch.randn(2, 79, 4).double()
    found = propose(logits, deltas, anchors, sizes, config, training=False)
    for image, usable in enumerate(anchors.on_picture):
        levels = [level[usable[level]].tolist() for level in torch.arange(79).split(counts)]
        own = logits[image], deltas[image], anchors.boxes, levels, sizes[image].tolist()
        pairs = plain.proposals(*own, config)
        assert_holds(found, image, [(logit.sigmoid(), box, 0) for logit, box in pairs])


@pytest.mark.parametrize("seed", range(8))
def test_detections_equal_the_plain_version(seed):
    torch.manual_seed(seed)
    config = InferenceConfig(min_score=seed / 7, nms_iou=0.3, max_detections=(5, 100)[seed % 2])
    scores, boxes = torch.rand(2, 20, 3, dtype=torch.float64), random_boxes(2, 20, 3)
    valid = torch.rand(2, 20) < 0.8
    scores[~valid], boxes[~valid] = torch.nan, torch.nan
    found = select_detections(scores, boxes, valid, config)
    for image, kept in enumerate(valid):
        assert_holds(
            found, image, plain.detections(scores[image, kept], boxes[image, kept], config)
        )


@pytest.mark.parametrize(("nms", "expected"), [("hard", [0.9, 0.7]), ("soft", [0.9, 0.7, 0.32])])
def test_soft_nms_lowers_a_score_where_hard_nms_drops_the_box(nms, expected):
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 6]])[None, :, None].expand(1, 2, 2, 4)
    scores = torch.tensor([[[0.9, 0.0], [0.8, 0.7]]])
    found = select_detections(scores, boxes, torch.ones(1, 2).bool(), InferenceConfig(nms=nms))
    assert found.scores[found.valid].tolist() == pytest.approx(expected)
    assert found.labels[found.valid].tolist() == [0, 1, 0][: len(expected)]


@pytest.mark.parametrize(
    "view", extra_views(InferenceConfig(flip=True, scales=(0.5, 1.5))), ids=str
)
def test_a_view_moves_pixels_and_boxes_alike(view):
    pictures, sizes = torch.zeros(2, 3, 64, 96), torch.tensor([[64, 96], [50, 70]])
    pictures[:, :, 12:32, 8:40] = 1
    boxes = torch.tensor([8.0, 12, 40, 32]).expand(2, 1, 4)
    moved = view.of_boxes(boxes, sizes)
    for picture, box in zip(view.of_pictures(pictures, sizes, InputConfig()), moved, strict=True):
        lit = (picture[0] > 0.5).nonzero().flip(1)
        assert torch.cat([lit.amin(0), lit.amax(0) + 1]).tolist() == box[0].tolist()
    assert_close(view.undo(moved, sizes), boxes)


def test_each_view_is_taken_once():
    assert extra_views(InferenceConfig()) == []
    assert extra_views(InferenceConfig(scales=(2.0, 1.0, 2.0))) == [View(2.0, False)]


@torch.no_grad()
def test_flip_testing_averages_both_views_of_the_same_proposals():
    images = batch_of([(64, 96)])[0]
    single, double = (opinionated(detector_of({"test.flip": f})).eval() for f in (False, True))
    first = single.first_stage(images)
    scores, boxes = single.roi_heads(first.table, first.proposals, images.sizes)
    table = single.first_stage(images._replace(pixels=images.pixels.flip(3))).table
    mirrored = first.proposals._replace(boxes=mirror(first.proposals.boxes, images.sizes))
    other_scores, other_boxes = single.roi_heads(table, mirrored, images.sizes)
    assert (scores - other_scores).abs().max() > 1e-3

    found = double.stages(images)
    assert_close(found.scores, (scores + other_scores) / 2)
    assert_close(found.boxes, clip((boxes + mirror(other_boxes, images.sizes)) / 2, images.sizes))


@torch.no_grad()
def test_multi_scale_testing_answers_in_the_pictures_own_pixels():
    images = batch_of()[0]
    single, several = (
        detector_of({"test.scales": scales, "test.flip": len(scales) > 1}).eval().stages(images)
        for scales in ([1], [0.75, 1.5])
    )
    assert not torch.equal(single.scores, several.scores)
    assert_close(several.boxes, single.boxes, rtol=0, atol=0.5)  # an untrained head barely moves


@torch.no_grad()
def test_an_objectness_share_of_a_half_gives_the_geometric_mean():
    images = batch_of()[0]
    plain, mixed = (
        opinionated(detector_of({"test.objectness_share": share})).eval().stages(images)
        for share in (0.0, 0.5)
    )
    assert_close(mixed.scores.square(), plain.scores * plain.first.proposals.scores[..., None])
