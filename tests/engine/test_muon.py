"""Muon, held against singular value decompositions and a plain loop over layers."""

import copy

import pytest
import torch
from timm.layers import ScaledStdConv2d
from torch import nn

from frcnn.config.run import OptimConfig
from frcnn.engine.muon import UPDATE_RMS, block_shape, orthogonalised
from frcnn.engine.optimiser import Optimiser

RANKS = torch.arange(1.0, 65)
SPECTRA = {"flat": RANKS**0, "falling": 1 / RANKS, "steep": RANKS**-3, "one": 1.0 * (RANKS == 1)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e3])
@pytest.mark.parametrize("spectrum", SPECTRA.values(), ids=SPECTRA)
def test_singular_values_even_out_and_never_run_away(spectrum, scale, dtype):
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(20, rows, 64))[0] for rows in (64, 200))
    found = orthogonalised((left * spectrum * scale @ right.mT).to(dtype)).float()
    along_own_vectors = (left.mT @ found @ right).diagonal(dim1=1, dim2=2)
    assert along_own_vectors[:, spectrum > 0.02].min() > 0.6
    assert torch.linalg.svdvals(found).max() < 1.3


def test_no_gradient_gives_no_update():
    assert not orthogonalised(torch.zeros(1, 8, 16)).any()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(8, 96, 3), (96, 72)),
        (nn.Linear(10, 512), (128, 10)),
        (nn.Linear(10, 192), (96, 10)),
        (nn.Conv2d(64, 64, 3, groups=64), None),
        (nn.LayerNorm((8, 8)), None),
    ],
)
def test_block_shapes(layer, shape):
    assert block_shape(layer) == shape


def test_a_layers_other_weights_are_left_to_adamw():
    optimiser = Optimiser(nn.Sequential(ScaledStdConv2d(8, 64, 3)), OptimConfig("muon"))
    assert [len(muon.weights) for muon in optimiser.muons.values()] == [64 * 8 * 9]


def by_decomposition(matrix):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / (1.05 * values.pow(4).sum().sqrt()).sqrt()
    for margin in (1, 1.05, 1, 1):
        values = (3.4445 * values - 4.775 * values**3 + 2.0315 * values**5) / margin
    return left * values @ right


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_hidden_matrices_take_muons_steps_and_all_else_adamws(precision):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.backbone = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3), nn.Flatten())
    model.hidden, model.logits = nn.Linear(32, 256), nn.Linear(256, 4)
    plain = copy.deepcopy(model.to(memory_format=torch.channels_last))
    config = OptimConfig("muon", 0.01, 0.25, weight_decay=0.3, clip_norm=0.1)
    ours = Optimiser(model, config, precision)

    rates = {w: 0.0025 if "backbone" in name else 0.01 for name, w in plain.named_parameters()}
    layers = (*plain.backbone[:2], plain.hidden)
    momenta = {layer.weight: torch.zeros_like(layer.weight) for layer in layers}
    others = [{"params": [w], "lr": rate} for w, rate in rates.items() if w not in momenta]
    adamw = torch.optim.AdamW(others, weight_decay=0.3)
    for step, pictures in enumerate(torch.randn(6, 16, 8, 6, 6)):
        ours.gradients.zero_()
        scale = torch.nan if step in (0, 3) else ours.loss_scale or 1
        (model(pictures).square().mean() * scale).backward()
        if not ours.update(step, 0.01, torch.tensor(True))[1]:
            continue
        plain.zero_grad()
        plain(pictures).square().mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        adamw.step()
        for weight, momentum in momenta.items():
            direction = weight.grad + 0.9 * momentum.mul_(0.9).add_(weight.grad)
            blocks = direction.flatten(1).split(128)
            update = torch.cat([by_decomposition(b) * max(b.shape) ** 0.5 for b in blocks])
            weight.data -= rates[weight] * (0.3 * weight + UPDATE_RMS * update.view_as(weight))
    assert ours.updates.tolist() == [4] * len(ours.updates)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
