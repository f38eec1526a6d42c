import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import box_iou

from frcnn.ops import matching
from frcnn.ops.matching import MATCHERS, Overlaps
from frcnn.structures import IGNORED, POSITIVE
from tests.models.cases import random_boxes
from tests.reference import targets as plain


def overlaps_of(candidates, objects):
    """Of one image, with no padding."""
    boxes = [torch.as_tensor(part, dtype=torch.float32)[None] for part in (candidates, objects)]
    usable, valid = (torch.ones(part.shape[:2], dtype=torch.bool) for part in boxes)
    return Overlaps(boxes[0], usable, boxes[1], valid)


@pytest.mark.parametrize("name", ["max_iou", "greedy"])
@pytest.mark.parametrize("seed", range(40))
def test_equals_the_plain_version(name, seed, monkeypatch):
    """With ties, NaN in padding, several blocks, and at times more objects than candidates."""
    torch.manual_seed(seed)
    count, slots = int(torch.randint(1, 40, ())), int(torch.randint(1, 12, ()))
    monkeypatch.setattr(matching, "PAIRS_PER_BLOCK", count * (1 + seed % 5))
    shape = {"extent": (6, 12, 100)[seed % 3], "whole": seed % 3 < 2}
    candidates, objects = random_boxes(3, count, **shape), random_boxes(3, slots, **shape)
    usable, valid = torch.rand(3, count) < 0.8, torch.rand(3, slots) < 0.7
    usable[:, 0] = True
    candidates[~usable], objects[~valid] = torch.nan, torch.nan
    rule = *((0.7, 0.3), (0.5, 0.5), (0.0, 0.0), (1.0, 0.25))[seed % 4], seed % 7 > 1

    match = MATCHERS[name](Overlaps(candidates, usable, objects, valid), *rule)
    assert (match.state[~usable] == IGNORED).all()
    for image, (gt_index, state, _) in enumerate(zip(*match, strict=True)):
        own = candidates[image, usable[image]], objects[image, valid[image]]
        states, owners = map(torch.tensor, getattr(plain, name)(*own, *rule))
        assert_close(state[usable[image]], states)
        slot_of_object = valid[image].nonzero()[:, 0]
        assert_close(gt_index[state == POSITIVE], slot_of_object[owners[states == POSITIVE]])


def test_greedy_gives_rivals_for_one_candidate_a_candidate_each():
    overlaps = overlaps_of([[0, 0, 10, 10], [6, 0, 16, 10]], [[0, 0, 10, 10], [1, 0, 11, 10]])
    assert MATCHERS["max_iou"](overlaps, 0.7, 0.3, True).state.tolist() == [[POSITIVE, IGNORED]]
    match = MATCHERS["greedy"](overlaps, 0.7, 0.3, True)
    assert (match.state.tolist(), match.gt_index.tolist()) == ([[POSITIVE] * 2], [[0, 1]])


@pytest.mark.parametrize("name", ["max_iou", "greedy"])
def test_thousands_of_objects_all_count_and_memory_is_bounded(name):
    corners = torch.cartesian_prod(torch.arange(50.0), torch.arange(40.0)) * 10
    objects = torch.cat([corners, corners + 8], 1)
    overlaps = overlaps_of(objects.flip(0) + 1, objects)
    assert max(block.numel() for _, block in overlaps.blocks()) <= matching.PAIRS_PER_BLOCK
    match = MATCHERS[name](overlaps, 0.7, 0.3, True)
    assert (match.state == POSITIVE).all()
    assert_close(match.gt_index[0], torch.arange(2000).flip(0))


def test_each_objects_best_iou():
    torch.manual_seed(0)
    candidates, objects = random_boxes(2, 20).float()
    found = overlaps_of(candidates, objects).best_of_objects()
    assert_close(found[0], box_iou(objects, candidates).amax(1))
