import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision import ops

from frcnn.ops.box_coding import decode, encode
from frcnn.ops.losses import BOX_LOSSES, smooth_l1
from frcnn.structures import Targets
from tests.models.cases import random_boxes

WEIGHTS = (10.0, 10.0, 5.0, 5.0)
ORACLES = {
    "iou": lambda a, b: 1 - ops.box_iou(a, b).diagonal(),
    "giou": ops.generalized_box_iou_loss,
    "diou": ops.distance_box_iou_loss,
    "ciou": ops.complete_box_iou_loss,
}


@pytest.fixture
def targets():
    torch.manual_seed(0)
    boxes, objects = random_boxes(2, 1, 60)
    ones = torch.ones(1, 60, dtype=torch.float64)
    return Targets(ones, boxes, objects, ones, encode(objects, boxes, WEIGHTS), ones, ones, ones)


@pytest.mark.parametrize("beta", [0.0, 1 / 9, 1.0, torch.tensor(0.5)])
def test_smooth_l1_equals_torchs(beta):
    values = torch.linspace(-2, 2, 41).round(decimals=1).requires_grad_()
    found = smooth_l1(values, beta)
    expected = F.smooth_l1_loss(values, torch.zeros(41), reduction="none", beta=float(beta))
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(loss.sum(), values) for loss in (found, expected)))


def test_l1_takes_no_notice_of_beta(targets):
    found = BOX_LOSSES["l1"](targets.deltas + 0.25, targets, WEIGHTS, 1.0)
    assert_close(found, torch.ones_like(found))


@pytest.mark.parametrize("name", ORACLES)
def test_overlap_losses_and_gradients_equal_torchvisions(name, targets):
    deltas = (3 * torch.randn_like(targets.deltas)).requires_grad_()
    found = BOX_LOSSES[name](deltas, targets, WEIGHTS, 0.0)[0]
    expected = ORACLES[name](decode(deltas, targets.boxes, WEIGHTS)[0], targets.object_boxes[0])
    assert_close(found, expected, rtol=0, atol=1e-6)
    gradients = (torch.autograd.grad(loss.sum(), deltas) for loss in (found, expected))
    assert_close(*gradients, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", BOX_LOSSES)
@pytest.mark.parametrize("error", [0.0, -1e4, 1e4])
def test_exact_and_wild_predictions_have_finite_gradients(name, error, targets):
    targets = Targets(*(part.float() for part in targets))
    deltas = (targets.deltas + error).requires_grad_()
    losses = BOX_LOSSES[name](deltas, targets, WEIGHTS, 1 / 9)
    assert ((losses.abs() < 1e-4) if error == 0 else (losses > 0.9)).all()
    assert torch.autograd.grad(losses.sum(), deltas)[0].isfinite().all()
