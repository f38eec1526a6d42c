import pytest
import torch
from torch.testing import assert_close

from frcnn.cli.compose import Library
from frcnn.config.section import flatten, nest
from frcnn.data.synthetic import CLASSES
from frcnn.model_file import ModelCard, StoredModel, describe, read_model, write_model
from tests.models.cases import FEW_BOXES, batch_of, detector_of, gradients_of

SETTINGS = FEW_BOXES | {"roi.samples": 4, "rpn.test_top_n": 4, "rpn.samples": 16}


@pytest.mark.parametrize("family", Library().options("model"))
def test_each_model_takes_a_step_and_reloads_with_equal_detections(family, tmp_path):
    settings = flatten(nest(Library().recipe({"model": family}))["model"])
    # VGG16's smallest anchor must fit inside the picture.
    images, truth, seeds = batch_of([(140, 140) if family == "vgg16" else (64, 96)])
    detector = detector_of(SETTINGS, base=settings)
    with torch.no_grad():
        before = detector.eval()(images)
    losses, _, gradients = gradients_of(detector, images, truth, seeds)
    assert all(loss.isfinite().all() for loss in losses.values())
    assert all(gradient is not None for gradient in gradients.values())
    torch.optim.SGD(detector.parameters(), 1e-3).step()
    del gradients
    detector.zero_grad()

    path = tmp_path / "model.safetensors"
    card = ModelCard(describe(detector), tuple(CLASSES), tuple(range(len(CLASSES))))
    write_model(path, StoredModel(card, detector.state_dict()))
    reloaded = read_model(path).build()
    path.unlink()  # up to 550 MB
    with torch.no_grad():
        after = detector.eval()(images)
        assert after.valid.any() and not torch.equal(before.scores, after.scores)
        assert_close(reloaded(images), after, rtol=0, atol=0)
