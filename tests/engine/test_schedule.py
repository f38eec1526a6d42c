import pytest
import torch
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    CosineAnnealingLR,
    LinearLR,
    MultiStepLR,
)

from frcnn.config.run import OptimConfig
from frcnn.engine.schedule import learning_rate, validation_steps


def torch_rates(steps, make_scheduler):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=0.02)
    scheduler, rates = make_scheduler(optimiser), []
    for _ in range(steps):
        rates.append(optimiser.param_groups[0]["lr"])
        optimiser.step()
        scheduler.step()
    return rates


def test_the_step_schedule_is_torchs_warm_up_and_drops():
    expected = torch_rates(
        90, lambda sgd: ChainedScheduler([LinearLR(sgd, 0.001, 1, 10), MultiStepLR(sgd, [60, 80])])
    )
    config = OptimConfig(warmup_steps=10)
    assert [learning_rate(step, 90, config) for step in range(90)] == pytest.approx(expected)


@pytest.mark.parametrize("hold", [0, 7])
def test_the_cosine_is_torchs_after_the_hold(hold):
    expected = [0.02] * hold + torch_rates(40 - hold, lambda sgd: CosineAnnealingLR(sgd, 40 - hold))
    config = OptimConfig(schedule="cosine", warmup_steps=0, hold_steps=hold)
    assert [learning_rate(step, 40, config) for step in range(40)] == pytest.approx(expected)


def test_the_coco_schedule_drops_at_60_and_80_thousand():
    rates = [
        learning_rate(step, 90_000, OptimConfig()) for step in (59_999, 60_000, 79_999, 80_000)
    ]
    assert rates == pytest.approx([0.02, 0.002, 0.002, 0.0002])


@pytest.mark.parametrize(
    ("steps", "validations", "expected"), [(10, 3, {3, 6, 10}), (2, 6, {1, 2}), (7, 1, {7})]
)
def test_validations_are_evenly_spaced_and_the_last_is_at_the_end(steps, validations, expected):
    assert validation_steps(steps, validations) == expected
