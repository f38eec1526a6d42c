"""Balanced random samples of a fixed shape."""

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.structures import NEGATIVE, POSITIVE


def uniform_noise(seeds: Tensor, stream: int, count: int) -> Tensor:
    """[B, count] float32 in [0, 1): a hash of each image's seed [B], the stream and the position.

    With no generator to advance, an image's sample depends on neither its batch nor its rank.
    """
    folded = (seeds ^ _scramble(seeds >> 32 & 0xFFFFFFFF)) & 0xFFFFFFFF
    start = _scramble(_scramble(folded) + stream)
    position = _scramble(torch.arange(count, device=seeds.device))
    return (_scramble(start[:, None] ^ position) >> 8).float() / 2**24


def _scramble(bits: Tensor) -> Tensor:
    """A well-mixed 32-bit hash. Its multiplier is small enough never to overflow int64."""
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return bits ^ (bits >> 16)


def weighted_noise(noise: Tensor, log_weights: Tensor) -> Tensor:
    """Noise in [0, 1] whose top k is a draw in proportion to the weights (the Gumbel trick)."""
    return (log_weights - (-noise.log()).log()).sigmoid()


def top_slots(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` largest of scores [B, N] and their indices; -inf and 0 where N is too few."""
    found: int = torch.sym_min(count, scores.shape[1])  # type: ignore[assignment]
    values, index = scores.topk(found)
    return F.pad(values, (0, count - found), value=-torch.inf), F.pad(index, (0, count - found))


def balanced_sample(
    state: Tensor, noise: Tensor, samples: int, positive_fraction: float
) -> tuple[Tensor, Tensor]:
    """Draw `samples` of [B, N] candidates: positives up to their share, then negatives.

    The top k of uniform noise is a uniform draw without repeats. Returns `index` and `valid`,
    both [B, samples], with the positives first.
    """
    quota = min(int(samples * positive_fraction), state.shape[1])
    drawn = torch.where(state == POSITIVE, noise, -1.0).topk(quota, sorted=False)
    priority = torch.where(state == NEGATIVE, noise, -1.0)
    priority = priority.scatter_reduce(
        1, drawn.indices, torch.where(drawn.values >= 0, drawn.values + 2, -1.0), "amax"
    )
    priority, index = top_slots(priority, samples)
    return index, priority >= 0
