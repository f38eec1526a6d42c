"""With the same weights and samples, a training step equals torchvision's."""

import pytest
import torch
from torch.testing import assert_close

from frcnn.ops.sampling import uniform_noise
from frcnn.torchvision_layout import our_weights
from frcnn.torchvision_models import convert_state_dict
from tests.models.cases import batch_of, gradients_of
from tests.reference import targets as plain
from tests.reference.torchvision_oracles import (
    calibrate,
    float_pictures,
    narrow_faster_rcnn,
    without_resizing,
)

TOP_N, ROIS = 300, 64
LOSSES = {
    "rpn_class": "loss_objectness",
    "rpn_box": "loss_rpn_box_reg",
    "roi_class": "loss_classifier",
    "roi_box": "loss_box_reg",
}


def sampler(noise_of, samples, positive_fraction):
    """Draws from torchvision's own labels, by our noise."""

    def draw(labels_of_images):
        masks = [], []
        for image, labels in enumerate(labels_of_images):
            noise = noise_of(image, len(labels)).tolist()
            drawn = plain.sample(labels.clamp(max=1).tolist(), noise, samples, positive_fraction)
            for chosen, found in zip(drawn, masks, strict=True):
                found.append(torch.zeros(len(labels), dtype=torch.uint8))
                found[-1][chosen] = 1
        return masks

    return draw


def use_our_samples(oracle, truth, seeds):
    def roi_noise(image, count):  # our objects come after all the proposal slots
        objects = int(truth.valid[image].sum())
        noise = uniform_noise(seeds, 1, TOP_N + objects)[image]
        return torch.cat([noise[: count - objects], noise[TOP_N:]])

    oracle.rpn.fg_bg_sampler = sampler(lambda i, n: uniform_noise(seeds, 0, n)[i], 256, 0.5)
    oracle.roi_heads.fg_bg_sampler = sampler(roi_noise, ROIS, 0.25)
    loss = oracle.rpn.compute_loss
    oracle.rpn.compute_loss = lambda logits, deltas, labels, targets: loss(
        logits, deltas, [part.double() for part in labels], targets
    )


@pytest.mark.parametrize("v2", [False, True], ids=["v1", "v2"])
def test_losses_and_gradients_equal_torchvisions(v2):
    images, truth, seeds = batch_of([(150, 256), (160, 200)], (3, 6), dtype=torch.float64)
    oracle = narrow_faster_rcnn(
        v2=v2, rpn_post_nms_top_n_train=TOP_N, box_batch_size_per_image=ROIS
    )
    oracle = calibrate(without_resizing(oracle), float_pictures(images)).double().train()
    settings = {"rpn.train_top_n": TOP_N, "roi.samples": ROIS, "backbone.frozen_stride": 0}
    detector = convert_state_dict(oracle.state_dict(), overrides=settings).build()
    use_our_samples(oracle, truth, seeds)
    # Ours have been rounded to float32.
    oracle.transform.image_mean = detector.mean.flatten().tolist()
    oracle.transform.image_std = detector.std.flatten().tolist()

    objects = [
        {"boxes": boxes[valid], "labels": labels[valid] + 1}
        for boxes, labels, valid in zip(*truth[:3], strict=True)
    ]
    expected = oracle(float_pictures(images, torch.float64), objects)
    sum(expected.values()).backward()
    losses, counts, gradients = gradients_of(detector, images, truth, seeds)

    assert (counts["positive_rois"] > counts["objects"]).any()  # some proposals are positive
    for ours, theirs in LOSSES.items():
        assert expected[theirs] > 1e-3
        assert_close(losses[ours].mean(), expected[theirs], rtol=0, atol=1e-9)
    expected = our_weights({name: p.grad for name, p in oracle.named_parameters()}, 16)
    assert all(gradient.any() for name, gradient in expected.items() if "body" in name)
    assert_close(gradients, expected, rtol=0, atol=1e-9)
    state = our_weights(oracle.state_dict(), 16)  # with v2's running statistics
    assert_close(dict(detector.state_dict()), state, rtol=0, atol=1e-9)
