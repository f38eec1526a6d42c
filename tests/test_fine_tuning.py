import pytest
import torch
from torch.testing import assert_close

from frcnn.config.section import updated
from frcnn.errors import UserError
from frcnn.fine_tuning import transfer
from frcnn.model_file import read_model
from frcnn.models.detector import Detector
from tests.models.cases import VARIANTS, batch_of
from tests.tiny_models import CLASSES, write_tiny_model


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return read_model(write_tiny_model(tmp_path_factory.mktemp("model") / "start.safetensors"))


def started_from(stored, classes, changes=None):
    torch.manual_seed(1)
    detector = Detector(updated(stored.card.model, changes or {}), len(classes)).eval()
    return detector, transfer(stored, detector, classes)


@torch.no_grad()
def head_outputs(detector):
    """Each stage's logits and deltas for the proposals of one picture."""
    first = detector.first_stage(batch_of([(64, 96)])[0])
    pooled = detector.roi_heads.pool(first.table, first.proposals.boxes)
    return [head(pooled, first.proposals.valid, None) for head in detector.roi_heads.heads]


@pytest.mark.parametrize("changes", [{}, VARIANTS["cascade"]], ids=["plain", "cascade"])
def test_outputs_are_kept_by_name_whatever_the_order(changes, tmp_path):
    stored = read_model(write_tiny_model(tmp_path / "start.safetensors", changes))
    detector, said = started_from(stored, [CLASSES[2], "renamed", "added", CLASSES[0]])
    assert f"Classes kept: {CLASSES[2]}, cat\n  Classes new: renamed, added\n" in said
    assert said.endswith("Layers new: none")
    stages = zip(head_outputs(detector), head_outputs(stored.build()), strict=True)
    for (logits, deltas), (old_logits, old_deltas) in stages:
        assert_close(logits[..., [0, 1, 4]], old_logits[..., [0, 3, 1]], rtol=0, atol=1e-4)
        assert logits[..., 2:4].abs().max() < 0.2 * old_logits[..., 2].abs().max()
        if not changes:
            deltas, old_deltas = deltas[:, :, [0, 3]], old_deltas[:, :, [2, 0]]
        assert_close(deltas, old_deltas, rtol=0, atol=1e-4)


def test_the_same_classes_give_the_same_model(stored):
    detector, _ = started_from(stored, CLASSES)
    assert_close(dict(detector.state_dict()), stored.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "new"),
    [
        ({"anchors.ratios": [1]}, "rpn.logits, rpn.deltas"),
        ({"roi.class_specific_boxes": False}, "roi_heads.heads.0.deltas"),
        ({"roi.dynamic": True}, "none"),
    ],
)
def test_layers_that_no_longer_fit_are_listed(stored, changes, new):
    assert started_from(stored, CLASSES, changes)[1].endswith(f"Layers new: {new}")


def test_another_backbone_is_refused(stored):
    with pytest.raises(UserError, match="start.safetensors has the backbone test_resnet"):
        started_from(stored, CLASSES, {"backbone.name": "test_efficientnet"})
