"""`train.minutes`, on a clock that the test moves."""

import time

import pytest
import yaml
from safetensors.numpy import load_file

from frcnn.cli.main import main
from frcnn.data.batch_plan import TrainingPlan
from frcnn.engine.budget import _an_order_of_each_shape
from frcnn.engine.step import TrainingStep
from tests.data.scenes import labels_only
from tests.engine.runs import command
from tests.gpu.steps import run_config

MINUTE = 6000  # so long that the time really spent does not count


@pytest.fixture
def clock(monkeypatch):
    """A rehearsal takes a minute, and a real step `pace` minutes. Returns the minutes passed."""
    real, gradients, passed = time.monotonic, TrainingStep.gradients, []

    def start(pace, after_half=None):
        def slow(self, batch):
            now = after_half if after_half and sum(passed) >= 11 else pace
            passed.append(1 if len(passed) < 2 else now)
            return gradients(self, batch)

        monkeypatch.setattr(TrainingStep, "gradients", slow)
        monkeypatch.setattr(time, "monotonic", lambda: real() + 60 * MINUTE * sum(passed))
        return passed

    return start


def timed(data, output):
    words = command(data, output, {"train.minutes": 22 * MINUTE, "optim.schedule": "cosine"})
    return [word for word in words if not word.startswith("train.steps")]


@pytest.mark.parametrize("pace", [0.7, 1, 2])
def test_a_run_fills_its_time_even_if_the_rehearsal_misleads(pace, clock, data, tmp_path):
    passed = clock(pace)
    assert main(timed(data, tmp_path)) == 0
    assert 22 - 1.01 * pace <= sum(passed) <= 22


@pytest.mark.parametrize("after_half", [None, 0.5, 2])
def test_a_run_keeps_its_time_when_the_speed_changes_and_its_config_repeats_it(
    after_half, clock, data, tmp_path
):
    first, again = tmp_path / "first", tmp_path / "again"
    passed = clock(1, after_half)
    assert main(timed(data, first)) == 0
    assert 20 <= sum(passed) <= 22
    train = yaml.safe_load((first / "config.yaml").read_text())["train"]
    assert train["minutes"] is None
    assert bool(train["corrections"]) == bool(after_half)
    assert main(["train", f"config={first / 'config.yaml'}", f"output={again}"]) == 0
    one, other = (load_file(run / "last.safetensors") for run in (first, again))
    assert all((one[name] == other[name]).all() for name in one)


def test_a_stopped_run_gets_only_the_time_that_is_left(clock, stop, data, tmp_path):
    passed = clock(1)
    stop(timed(data, tmp_path), 2)
    before = sum(passed)
    passed.clear()
    assert main(timed(data, tmp_path)) == 0
    assert 20 <= before + sum(passed) <= 22


@pytest.mark.parametrize(("fixed", "canvases"), [(False, 1), (True, 2)])
def test_each_fixed_shape_is_rehearsed(fixed, canvases):
    split = labels_only([(64, 128), (128, 64)] * 4, [1] * 8)
    plan = TrainingPlan(split, run_config({"train.fixed_shapes": fixed}))
    rehearsed = [order.canvas for order in _an_order_of_each_shape(plan, slice(0, 1))]
    assert len(rehearsed) == len(set(rehearsed)) == canvases
