import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision import ops
from torchvision.ops.poolers import LevelMapper

from frcnn.ops.feature_table import FeatureTable
from frcnn.ops.roi_pooling import assign_levels, roi_align, roi_align_adaptive, roi_pool
from tests.models.cases import random_boxes

STRIDES = (4, 8, 16)


def pyramid(seed):
    torch.manual_seed(seed)
    shapes = ((13, 18), (7, 9), (1, 5))
    return [torch.randn(2, 3, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(found, expected, maps):
    assert_close(found, expected)
    direction = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(values, maps, direction) for values in (found, expected)))


def assert_pools_as(ours, theirs, seed):
    """`theirs` takes one box at a time. Some boxes leave the map, and some are under a cell."""
    maps = pyramid(seed)
    boxes, level = random_boxes(2, 12, extent=130) - 20, torch.randint(3, (2, 12))
    boxes[:, :2, 2:] = boxes[:, :2, :2] + 0.3
    expected = [
        theirs(maps[at][image, None], [box[None]], 1 / STRIDES[at])
        for image in range(2)
        for box, at in zip(boxes[image], level[image], strict=True)
    ]
    found = ours(FeatureTable.of(maps, STRIDES), boxes, level)
    assert_same_with_gradients(found, torch.cat(expected), maps)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("size", "samples"), [(7, 2), (1, 1), (4, 3)])
def test_roi_align(size, samples, aligned):
    assert_pools_as(
        lambda *where: roi_align(*where, size, samples, aligned),
        lambda features, box, scale: ops.roi_align(features, box, size, scale, samples, aligned),
        seed=size,
    )


@pytest.mark.parametrize("aligned", [False, True])
def test_adaptive_roi_align(aligned):
    assert_pools_as(
        lambda *where: roi_align_adaptive(*where, 3, aligned, levels=3),
        lambda features, box, scale: ops.roi_align(features, box, 3, scale, 0, aligned),
        seed=0,
    )


def test_roi_pool():
    assert_pools_as(
        lambda *where: roi_pool(*where, 3, levels=3),
        lambda features, box, scale: ops.roi_pool(features, box, 3, scale),
        seed=0,
    )


def test_levels_equal_torchvisions():
    torch.manual_seed(0)
    on_the_limits = torch.tensor([[0, 0, side, side] for side in (111, 112, 224, 448, 2000)])
    boxes = torch.cat([random_boxes(300, extent=1500), on_the_limits]).float()
    assert_close(assign_levels(boxes[None], (4, 8, 16, 32), 224)[0], LevelMapper(2, 5)([boxes]))


@pytest.mark.parametrize("size", [3, 5])
def test_patches_are_what_a_padded_convolution_sees(size):
    maps = pyramid(0)
    expected = torch.cat([F.unfold(level, size, padding=size // 2) for level in maps], 2)
    cells = torch.arange(expected.shape[2]).expand(2, -1)
    found, _ = FeatureTable.of(maps, STRIDES).patches(cells, size)
    assert_same_with_gradients(found, expected.mT.reshape(-1, 3, size, size), maps)
