import pytest
import torch

from frcnn.ops.sampling import balanced_sample, uniform_noise
from frcnn.structures import NEGATIVE, POSITIVE
from tests.reference import targets as plain


@pytest.mark.parametrize("seed", range(30))
def test_equals_the_plain_version(seed):
    torch.manual_seed(seed)
    count, samples = torch.randint(1, 60, (2,)).tolist()
    fraction = (0.5, 0.25, 0.0, 1.0)[seed % 4]
    state = torch.multinomial(torch.rand(4, 3) ** 3, count, replacement=True) - 1
    noise = torch.rand(4, count).argsort() / count  # no ties, and one exact zero
    index, valid = balanced_sample(state, noise, samples, fraction)
    assert index.shape == valid.shape == (4, samples)
    for image in range(4):
        drawn = plain.sample(state[image].tolist(), noise[image].tolist(), samples, fraction)
        assert index[image, valid[image]].tolist() == drawn[0] + drawn[1]


def test_every_candidate_of_a_kind_is_equally_likely():
    draws = 4000
    state = torch.tensor([POSITIVE] * 8 + [NEGATIVE] * 24).expand(draws, -1)
    index, _ = balanced_sample(state, uniform_noise(torch.arange(draws), 0, 32), 8, 0.5)
    shares = index.flatten().bincount() / draws
    assert (shares - torch.tensor([4 / 8] * 8 + [4 / 24] * 24)).abs().max() < 0.03


def test_noise_is_uniform_and_unrelated_across_seeds_streams_and_positions():
    seeds = torch.tensor([0, 1, 2, 2**32, 2**32 + 1, 2**62])
    noise = torch.cat([uniform_noise(seeds, stream, 20_001) for stream in (0, 1)])
    assert noise.min() >= 0 and noise.max() < 1
    assert (noise.sort().values - torch.linspace(0, 1, 20_001)).abs().max() < 0.015
    series = torch.cat([noise[:, 1:], noise[:, :-1]])
    assert (series.corrcoef() - torch.eye(len(series))).abs().max() < 0.03
