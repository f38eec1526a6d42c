"""The flat optimiser, held against torch.optim's plain loops over separate tensors."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from frcnn.config.run import OptimConfig
from frcnn.engine.optimiser import FIRST_LOSS_SCALE, Optimiser

SOUND, UNSOUND = torch.tensor(True), torch.tensor(False)
PICTURES = torch.randn(8, 2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.frozen = nn.Conv2d(3, 3, 1).requires_grad_(False)
    model.backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Flatten())
    model.head = nn.Linear(64, 5)
    return model.to(memory_format=torch.channels_last)


def oracle(model, config):
    """Each tensor's rate factor and decay are spelt out."""
    backbone, bias = config.backbone_lr_factor, config.bias_lr_factor
    settings = {
        "backbone.0.weight": (backbone, True),
        "backbone.0.bias": (backbone * bias, config.decay_biases),
        "backbone.1.weight": (backbone, config.decay_norms),
        "backbone.1.bias": (backbone, config.decay_norms),
        "head.weight": (1, True),
        "head.bias": (bias, config.decay_biases),
    }
    groups = [
        {"params": [model.get_parameter(name)], "lr": factor * config.lr}
        | {"weight_decay": decays * config.weight_decay}
        for name, (factor, decays) in settings.items()
    ]
    if config.name == "sgd":
        return torch.optim.SGD(groups, momentum=config.momentum, foreach=False)
    return torch.optim.AdamW(groups, betas=(config.momentum, 0.999), foreach=False)


def backward(model, optimiser, step, factor=1.0):
    optimiser.gradients.zero_()
    scale = 1 if optimiser.loss_scale is None else optimiser.loss_scale
    (model(PICTURES[step]).square().mean() * scale * factor).backward()


@pytest.mark.parametrize("name", ["sgd", "adamw"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"backbone_lr_factor": 0.25, "bias_lr_factor": 2.0, "decay_biases": False},
        {"clip_norm": 1.0, "decay_norms": True, "momentum": 0.0},
    ],
)
def test_updates_equal_torch_optims_and_bad_steps_leave_no_trace(name, precision, keys):
    config = OptimConfig(name, lr=0.01, weight_decay=0.3, ema=0.3, **keys)
    model = network()
    plain = copy.deepcopy(model)
    ours, theirs = Optimiser(model, config, precision), oracle(plain, config)
    average = AveragedModel(plain, avg_fn=lambda old, new, _: decay * old + (1 - decay) * new)
    average.update_parameters(plain)
    for step in range(8):
        backward(model, ours, step, torch.nan if step in (0, 4) else 1.0)
        norm, made = ours.update(step, config.lr, UNSOUND if step == 6 else SOUND)
        assert made == (step not in (0, 4, 6))
        if made:
            theirs.zero_grad()
            plain(PICTURES[step]).square().mean().backward()
            expected = nn.utils.clip_grad_norm_(plain.parameters(), config.clip_norm or torch.inf)
            torch.testing.assert_close(norm, expected)
            theirs.step()
            decay = min(config.ema, (step + 1) / (step + 10))
            average.update_parameters(plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    for key, value in ours.by_name(ours.average).items():
        torch.testing.assert_close(value, average.module.get_parameter(key))
    assert model.backbone[0].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("factor", "sound", "change"),
    [(1.0, SOUND, 2 ** (1 / 2000)), (torch.inf, SOUND, 0.5), (torch.nan, UNSOUND, 1.0)],
)
def test_only_an_overflow_halves_the_loss_scale(factor, sound, change):
    model = network()
    optimiser = Optimiser(model, OptimConfig(), "fp16")
    backward(model, optimiser, 0, factor)
    optimiser.update(0, 0.01, sound)
    assert optimiser.loss_scale.item() == pytest.approx(FIRST_LOSS_SCALE * change)
