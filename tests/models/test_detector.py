"""Inputs and number types on which detectors commonly fail."""

import pytest
import torch
from torch.testing import assert_close

from frcnn.errors import UserError
from frcnn.ops.losses import BOX_LOSSES
from tests.models.cases import (
    VARIANTS,
    batch_of,
    detector_of,
    gradients_of,
    opinionated,
    truth_of,
)


def assert_finite(*groups):
    for name, values in (item for group in groups for item in group.items()):
        assert values is not None and values.isfinite().all(), name


@pytest.mark.parametrize("variant", VARIANTS)
def test_images_with_no_objects_are_learnt_as_background(variant):
    images, _, seeds = batch_of()
    detector = detector_of(VARIANTS[variant])
    losses, counts, gradients = gradients_of(detector, images, truth_of([[], []]), seeds)
    assert_finite(losses, gradients)
    assert not (losses["rpn_box"].any() or losses["roi_box"].any())
    assert losses["rpn_class"].min() > 0 and losses["roi_class"].min() > 0
    assert counts["negative_anchors"].tolist() == [32, 32]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_picture_that_is_one_crowd_teaches_nothing(variant):
    images, _, seeds = batch_of()
    crowds = truth_of([[(-200, -200, 400, 400, -1)]] * 2)
    losses, counts, gradients = gradients_of(detector_of(VARIANTS[variant]), images, crowds, seeds)
    assert not any(values.any() for values in (losses | counts | gradients).values())


@pytest.mark.parametrize("box_loss", BOX_LOSSES)
def test_an_object_that_no_usable_anchor_overlaps_is_counted_and_harmless(box_loss):
    images, _, seeds = batch_of([(96, 128)])
    settings = {"rpn.border_margin": -10, "rpn.box_loss": box_loss, "roi.box_loss": box_loss}
    speck = truth_of([[(1, 1, 1.01, 3, 0)]])
    losses, counts, gradients = gradients_of(detector_of(settings), images, speck, seeds)
    assert_finite(losses, gradients)
    assert (counts["positive_anchors"], counts["objects_without_anchor"]) == (0, 1)
    assert counts["positive_rois"] == 1


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_picture_of_one_pixel(variant):
    images, _, seeds = batch_of([(32, 32)])
    images = images._replace(sizes=torch.tensor([[1, 1]]))
    detector = detector_of(VARIANTS[variant])
    losses, _, gradients = gradients_of(detector, images, truth_of([[(0, 0, 1, 1, 0)]]), seeds)
    assert_finite(losses, gradients, detector.state_dict())
    found = detector.eval()(images)
    assert (found.boxes[found.valid] <= 1).all()


@pytest.mark.parametrize("variant", VARIANTS)
def test_under_bf16_geometry_scores_and_losses_stay_in_float32(variant):
    detector, batch = detector_of(VARIANTS[variant]), batch_of([(64, 64)])
    expected, _ = detector.losses(*batch)
    with torch.autocast("cpu", torch.bfloat16):
        losses, _ = detector.losses(*batch)
        first, scores, boxes, found = detector.eval().stages(batch[0])
    sum(losses.values()).sum().backward()
    assert first.table.rows.dtype == torch.bfloat16
    kept = (first.logits, first.proposals.boxes, scores, boxes, found.boxes, *losses.values())
    assert {values.dtype for values in kept} == {torch.float32}
    assert (boxes != boxes.bfloat16()).float().mean() > 0.3
    assert_close(losses["rpn_box"], expected["rpn_box"], rtol=0.05, atol=0)
    assert_finite({name: p.grad for name, p in detector.named_parameters() if p.requires_grad})


@pytest.mark.parametrize("convs", [1, 2, 3])
def test_the_sparse_rpn_head_equals_the_dense_one_at_every_anchor(convs):
    detector = opinionated(detector_of({"rpn.convs": convs})).double()
    for conv in detector.rpn.convs:
        torch.nn.init.normal_(conv.bias)  # a bias shows up any leak past the map's edge
    first = detector.first_stage(batch_of([(64, 64), (40, 50)])[0])
    everywhere = torch.arange(first.logits.shape[1]).repeat(2, 1)
    assert_close(detector.rpn.at_anchors(first.table, everywhere), (first.logits, first.deltas))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone.strides": [8, 4, 16, 32]}, "fine to coarse"),
        ({"neck.kind": "none"}, "takes one map"),
        ({"anchors.sizes": [[32]]}, "needs 5 lists"),
        ({"roi.dynamic": True, "roi.cascade_ious": [0.6]}, "use one"),
        ({"roi.head": "backbone"}, "needs a VGG or ResNet"),
    ],
)
def test_settings_that_clash_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        detector_of(settings)
