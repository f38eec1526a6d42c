"""Box geometry, box coding and anchors."""

import pytest
import torch
import torchvision
from torch.testing import assert_close

from frcnn.ops.anchors import cell_anchors, grid_anchors, inside_image
from frcnn.ops.box_coding import decode, encode
from frcnn.ops.boxes import clip, iou, mirror
from tests.models.cases import random_boxes
from tests.reference import targets as plain
from tests.reference.inference import decoded

WEIGHTS = (10.0, 8.0, 5.0, 4.0)
SIZES = torch.tensor([[40, 70], [60, 30]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("whole", [False, True])
def test_iou_equals_torchvisions(whole):
    a, b = random_boxes(2, 30, extent=20, whole=whole)
    assert_close(iou(a[:, None], b), torchvision.ops.box_iou(a, b))


def test_boxes_are_clipped_and_mirrored_in_their_own_picture():
    boxes = random_boxes(2, 30) - 10
    for image, (height, width) in enumerate(SIZES.tolist()):
        clipped = torchvision.ops.clip_boxes_to_image(boxes[image], (height, width))
        assert_close(clip(boxes, SIZES)[image], clipped)
        mirrored = [[width - r, t, width - left, b] for left, t, r, b in boxes[image].tolist()]
        assert mirror(boxes, SIZES)[image].tolist() == mirrored


def test_coding_equals_the_formulas():
    boxes, references = random_boxes(2, 50)
    expected = [plain.deltas(*pair, WEIGHTS) for pair in zip(references, boxes, strict=True)]
    deltas = encode(boxes, references, WEIGHTS)
    assert_close(deltas, torch.tensor(expected, dtype=torch.float64))
    assert_close(decode(deltas, references, WEIGHTS), boxes)

    wild = 30 * torch.randn_like(deltas)  # past the limit on growth
    expected = [decoded(*pair, WEIGHTS) for pair in zip(references, wild, strict=True)]
    assert_close(decode(wild, references, WEIGHTS), torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_deltas_do_not_round_a_box(dtype):
    box = torch.tensor([[1203.0, 701.0, 1213.0, 711.0]])
    with torch.autocast("cpu", dtype):
        assert_close(decode(torch.zeros(1, 4, dtype=dtype), box, WEIGHTS), box, rtol=0, atol=0)


def test_anchors_equal_the_plain_loops():
    sizes, ratios = (20, 50), (0.3, 1.0, 2.0)
    found = grid_anchors(cell_anchors(sizes, ratios), (3, 5), (8, 8), 0.5)
    assert_close(found, plain.anchors(3, 5, 8, sizes, ratios).float())


@pytest.mark.parametrize("margin", [0, 3, -2])
def test_the_inside_filter_uses_each_pictures_own_border(margin):
    anchors = random_boxes(300, extent=80, whole=True) - 5
    for found, (height, width) in zip(inside_image(anchors, SIZES, margin), SIZES, strict=True):
        crossing = [max(-x, -y, r - width, b - height) for x, y, r, b in anchors.tolist()]
        assert found.tolist() == [distance <= margin for distance in crossing]
