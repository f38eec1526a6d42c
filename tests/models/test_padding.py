"""No result depends on spare slots, on what padding holds, or on the rest of the batch."""

import pytest
import torch
from torch.testing import assert_close

from frcnn.structures import GroundTruth, Images
from tests.models.cases import (
    VARIANTS,
    batch_of,
    detector_of,
    gradients_of,
    opinionated,
    with_crowd,
)

SIZES = ((64, 96), (50, 70), (60, 40))
EXACTLY = {"rtol": 0, "atol": 1e-10}


def with_more_slots(truth, slots=5):
    spare = (part.new_zeros(len(part), slots, *part.shape[2:]) for part in truth)
    return GroundTruth(*(torch.cat(pair, 1) for pair in zip(truth, spare, strict=True)))


def with_rubbish_in_spare_slots(truth):
    boxes = truth.boxes.masked_fill(~truth.valid[..., None], torch.nan)
    ignore = torch.where(truth.valid, truth.ignore, torch.rand(truth.valid.shape) < 0.5)
    return GroundTruth(boxes, truth.labels.masked_fill(~truth.valid, 999), truth.valid, ignore)


def with_noise_on_padding(images):
    pixels = torch.randint_like(images.pixels, 256)
    for image, (height, width) in enumerate(images.sizes):
        pixels[image, :, :height, :width] = images.pixels[image, :, :height, :width]
    return images._replace(pixels=pixels)


def rows_of(rows, images, truth, seeds):
    images, truth = ([part[rows] for part in parts] for parts in (images, truth))
    return Images(*images), GroundTruth(*truth), seeds[rows]


def case(variant):
    # More RoIs than there are proposals, so that the second stage has spare slots too.
    settings = VARIANTS[variant] | {"rpn.train_top_n": 10, "roi.samples": 20}
    images, truth, seeds = batch_of(SIZES, (1, 4), dtype=torch.float64)
    return opinionated(detector_of(settings)).double(), (images, with_crowd(truth), seeds)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_is_the_same_with_more_slots_rubbish_in_padding_and_another_order(variant):
    detector, (images, truth, seeds) = case(variant)
    losses, counts, gradients = gradients_of(detector, images, truth, seeds)
    assert all(loss.min() > 0 for loss in losses.values())

    order = torch.tensor([2, 0, 1])
    truth = with_rubbish_in_spare_slots(with_more_slots(truth))
    found = gradients_of(detector, *rows_of(order, with_noise_on_padding(images), truth, seeds))
    expected = [{name: value[order] for name, value in terms.items()} for terms in (losses, counts)]
    assert_close(found, (*expected, gradients), **EXACTLY)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "v2"])  # live norms
def test_an_images_losses_do_not_depend_on_its_batch(variant):
    detector, batch = case(variant)
    with torch.no_grad():
        together, alone = (detector.losses(*part)[0] for part in (batch, rows_of([1], *batch)))
    assert_close(alone, {name: loss[1:2] for name, loss in together.items()}, **EXACTLY)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_detections_depend_on_neither_the_batch_nor_the_padding(variant):
    detector, batch = case(variant)
    together = detector.eval()(batch[0])
    alone = detector(with_noise_on_padding(rows_of([1], *batch)[0]))
    assert alone.valid.any()
    for found, expected in zip(alone, together, strict=True):
        assert_close(found[alone.valid], expected[1, together.valid[1]], **EXACTLY)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_nan_in_spare_proposals_reaches_nothing(variant):
    detector, (images, truth, seeds) = case(variant)
    table, *_, proposals = detector.first_stage(images)
    proposals.valid[:, 6:] = False
    boxes = proposals.boxes.masked_fill(~proposals.valid[..., None], torch.nan)
    results = [
        (
            detector.roi_heads.train().losses(table, given, images.sizes, truth, seeds),
            detector.roi_heads(table, given, images.sizes),
        )
        for given in (proposals, proposals._replace(boxes=boxes))
    ]
    assert_close(*results, **EXACTLY)


def test_spare_rois_stay_out_of_the_batch_statistics():
    images, truth, seeds = batch_of(SIZES, dtype=torch.float64)
    results = []
    for slots in (64, 80):
        settings = VARIANTS["v2"] | {"rpn.train_top_n": 10, "roi.samples": slots}
        detector = detector_of(settings).double()
        results.append((gradients_of(detector, images, truth, seeds), detector.state_dict()))
    assert_close(*results, **EXACTLY)
