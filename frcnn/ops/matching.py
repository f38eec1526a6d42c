"""Which candidates (anchors or proposals) stand for which objects."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from frcnn.ops.boxes import area, harmless, intersection, iou
from frcnn.structures import IGNORED, NEGATIVE, POSITIVE, Match

# Objects are taken a block at a time, so memory does not grow with their number.
PAIRS_PER_BLOCK = 1 << 21
Threshold = float | Tensor


class Overlaps:
    """All pairs of candidates [B, N, 4] and objects [B, G, 4], never held at once."""

    def __init__(self, candidates: Tensor, usable: Tensor, objects: Tensor, valid: Tensor) -> None:
        # A box with no area overlaps nothing, which spares masking each block.
        candidates = torch.where(usable[..., None], candidates, 0.0)
        self.candidates = candidates.mT.contiguous().mT[:, None]  # one plane a coordinate
        self.objects = torch.where(
            valid[..., None], objects, harmless(objects, valid) - 2**20
        )  # empty slots sit far outside any picture
        self.usable = usable
        self.valid = valid

    def blocks(
        self, measure: Callable[[Tensor, Tensor], Tensor] = iou
    ) -> Iterator[tuple[int, Tensor]]:
        """The first object of each block, and its IoUs [B, objects in the block, N]."""
        step = max(1, PAIRS_PER_BLOCK // self.usable.shape[1])
        for first in range(0, self.valid.shape[1], step):
            yield first, measure(self.objects[:, first : first + step, None], self.candidates)

    def best_of_objects(self) -> Tensor:
        """[B, G] each object's best IoU; 0 in invalid slots."""
        return torch.cat([block.amax(2) for _, block in self.blocks()], 1)

    def covered_share(self) -> Tensor:
        """[B, N] the largest share of each usable candidate that lies inside one object."""
        inside = torch.zeros_like(self.candidates[:, 0, :, 0])
        for _, block in self.blocks(intersection):
            inside = torch.maximum(inside, block.amax(1))
        return inside / area(self.candidates[:, 0])


class _BestObject:
    """Each candidate's best object so far. Ties go to the lowest object."""

    def __init__(self, overlaps: Overlaps) -> None:
        self.iou = torch.zeros_like(overlaps.usable, dtype=overlaps.candidates.dtype)
        self.index = torch.zeros_like(overlaps.usable, dtype=torch.int64)

    def update(self, first: int, block: Tensor) -> None:
        best, index = block.max(1)
        self.index = torch.where(best > self.iou, first + index, self.index)
        self.iou = torch.maximum(best, self.iou)

    def reaches(self, threshold: Threshold) -> Tensor:
        return (self.iou >= threshold) & (self.iou > 0)


def attains_best(block: Tensor) -> Tensor:
    """[B, N] candidates that attain some object's best IoU, ties included, if it is above 0."""
    best = block.amax(2, keepdim=True)
    return (block - torch.where(best > 0, best, 2.0)).amax(1) == 0


def match_max_iou(
    overlaps: Overlaps, positive_iou: Threshold, negative_iou: Threshold, best_is_positive: bool
) -> Match:
    """The rule of the Faster R-CNN paper. Later rules win."""
    best = _BestObject(overlaps)
    best_for_an_object = torch.zeros_like(overlaps.usable)
    for first, block in overlaps.blocks():
        best.update(first, block)
        if best_is_positive:
            best_for_an_object = best_for_an_object | attains_best(block)

    state = torch.full_like(best.index, IGNORED)
    state = state.masked_fill(overlaps.usable & (best.iou < negative_iou), NEGATIVE)
    state = state.masked_fill(best_for_an_object, POSITIVE)
    state = state.masked_fill(best.reaches(positive_iou), POSITIVE)
    return Match(best.index, state, best.iou)


def match_greedy(
    overlaps: Overlaps, positive_iou: Threshold, negative_iou: Threshold, best_is_positive: bool
) -> Match:
    """The rule of Dive into Deep Learning: every object gets a candidate of its own.

    All that is not positive is background, so the last two settings play no part.
    """
    best = _BestObject(overlaps)
    candidates = overlaps.usable.shape[1]
    # The other objects can take G - 1 candidates at most, so an object's best G are enough.
    choices = min(overlaps.valid.shape[1], candidates)
    shortlists = []
    for first, block in overlaps.blocks():
        best.update(first, block)
        order = torch.arange(candidates, device=block.device)
        shortlists.append(_ranked(block.float().view(torch.int32), order).topk(choices).values)

    owner = _pair_off(torch.cat(shortlists, 1), candidates)
    state = torch.where(overlaps.usable, NEGATIVE, IGNORED)
    state = state.masked_fill(best.reaches(positive_iou) | (owner >= 0), POSITIVE)
    return Match(torch.where(owner >= 0, owner, best.index), state, best.iou)


_LOW_BITS = 2**32 - 1


def _ranked(iou_bits: Tensor, index: Tensor) -> Tensor:
    """One integer that sorts by IoU and then by lowest index: floats ≥ 0 sort as their bits do."""
    return iou_bits.long().bitwise_left_shift(32) + (_LOW_BITS - index)


# As an operator, this loop on the host is one call to tracers, and stays out of CUDA graphs.
@torch.library.custom_op("frcnn::pair_off", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _pair_off(shortlists: Tensor, candidates: int) -> Tensor:
    """[B, N] the object that takes each candidate, or -1, from ranked shortlists [B, G, G].

    Taking the largest IoU left, again and again, needs G rounds. A pair that is the best of both
    its row and its column is taken sooner or later, so each round here accepts all such pairs.
    """
    iou_bits = shortlists >> 32
    candidate = _LOW_BITS - (shortlists & _LOW_BITS)
    objects = torch.arange(shortlists.shape[1], device=shortlists.device)[:, None]
    claims = _ranked(iou_bits, objects)
    columns = candidate.flatten(1)
    owner = columns.new_full((len(columns), candidates), -1)
    is_open = iou_bits > 0
    while is_open.any():
        best_claim = torch.zeros_like(owner).scatter_reduce(
            1, columns, (claims * is_open).flatten(1), "amax"
        )
        best_of_column = claims == best_claim.gather(1, columns).view_as(claims)
        best_of_row = shortlists == (shortlists * is_open).amax(2, keepdim=True)
        taken = is_open & best_of_row & best_of_column
        owner.scatter_reduce_(1, columns, torch.where(taken, objects, -1).flatten(1), "amax")
        is_open &= ~taken.any(2, keepdim=True) & (owner.gather(1, columns).view_as(claims) < 0)
    return owner


@_pair_off.register_fake
def _owners(shortlists: Tensor, candidates: int) -> Tensor:
    return shortlists.new_empty(shortlists.shape[0], candidates)


Matcher = Callable[[Overlaps, Threshold, Threshold, bool], Match]
MATCHERS: dict[str, Matcher] = {"max_iou": match_max_iou, "greedy": match_greedy}
