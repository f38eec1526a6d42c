import random

import pytest
import torch
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    CosineAnnealingLR,
    LinearLR,
    MultiStepLR,
)

from frcnn.config.run import OptimConfig, TrainConfig
from frcnn.engine.schedule import learning_rate, place_in_plan, validation_steps, validations_passed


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


def test_a_correction_spreads_the_rest_of_the_plan_over_the_steps_left():
    train = TrainConfig(steps=8, corrections=((2, 5),))
    assert [place_in_plan(step, train) for step in range(9)] == [0, 1, 2, 2.5, 3, 3.5, 4, 4.5, 5]


@pytest.mark.parametrize("seed", range(10))
def test_corrections_never_change_the_past_and_the_last_step_ends_the_plan(seed):
    rng, train, places = random.Random(seed), TrainConfig(steps=50), [0]
    while (step := len(places)) <= train.steps:
        places.append(place_in_plan(step, train))
        if step < train.steps and rng.random() < 0.1:
            corrections = (*train.corrections, (step, train.steps))
            train = TrainConfig(steps=step + rng.randint(1, 20), corrections=corrections)
    assert places == [place_in_plan(step, train) for step in range(train.steps + 1)]
    assert places == sorted(set(places))
    assert places[-1] == 50
    assert validations_passed(train.steps - 1, train) < validations_passed(train.steps, train) == 6
