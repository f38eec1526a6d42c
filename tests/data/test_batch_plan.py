from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from frcnn.config.model import InputConfig
from frcnn.config.run import AugmentConfig, RunConfig
from frcnn.config.section import parse
from frcnn.data.batch_plan import TrainingPlan, evaluation_orders
from frcnn.data.repeat_sampling import epoch_images
from tests.data.scenes import labels_only

FRAMES = np.random.default_rng(0).integers(100, 700, (50, 2)).tolist()
SPLIT = labels_only(FRAMES, [n % 5 for n in range(49)] + [40])
JITTER = {"augment.short_sides": [640, 720, 800], "augment.scale_range": [0.5, 1.3]}


def plan_of(settings=None, split=SPLIT):
    return TrainingPlan(split, parse(RunConfig, {"train.batch_size": 4} | (settings or {})))


def content(samples):
    return [(s.image, s.view, s.seed, s.boxes.tolist()) for s in samples]


def test_a_step_depends_on_the_seed_and_its_number_alone():
    plan = plan_of(JITTER)
    in_turn = [content(plan.order(step).samples) for step in range(40)]
    for step in (39, 0, 14, 13, 27):
        assert content(plan.order(step).samples) == in_turn[step]
        assert content(plan_of(JITTER).order(step).samples) == in_turn[step]
        assert content(plan_of(JITTER | {"seed": 1}).order(step).samples) != in_turn[step]
    assert len({seed for step in in_turn for _, _, seed, _ in step}) == 160


def test_ranks_share_the_global_batch_and_its_canvas():
    plan = plan_of(JITTER)
    for step in range(5):
        whole, *parts = (plan.order(step, s) for s in (slice(None), slice(1), slice(1, 4)))
        assert content(parts[0].samples + parts[1].samples) == content(whole.samples)
        assert {part.canvas for part in parts} == {whole.canvas}


@pytest.mark.parametrize("size", [1, 4, 5, 64])
def test_an_epoch_shows_every_picture_in_full_batches_of_one_orientation(size):
    plan = plan_of({"train.batch_size": size})
    steps = range(plan.steps_per_epoch)
    first, second = ([plan.images_at(n * len(steps) + step) for step in steps] for n in (0, 1))
    assert first != second
    for epoch in (first, second):
        assert np.shape(epoch) == (-(-50 // size), size)
        assert set(np.ravel(epoch)) == set(range(50))
        mixed = [len({FRAMES[i][0] > FRAMES[i][1] for i in batch}) > 1 for batch in epoch]
        assert sum(mixed) <= 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        JITTER,
        JITTER | {"augment.crop": [700, 400]},
        {"augment.long_side": 500, "augment.scale_range": [1, 2]},
        {"model.input.canvas_multiple": 1, "augment.scale_range": [1.37, 1.37]},
    ],
)
def test_fixed_shapes_are_few_hold_everything_and_change_no_picture(settings):
    fixed, free = plan_of(settings | {"compile": True}), plan_of(settings)
    orders = [fixed.order(step) for step in range(60)]
    for step, order in enumerate(orders):
        assert content(order.samples) == content(free.order(step).samples)
        for sample in order.samples:
            assert np.less_equal(sample.view.size, order.canvas).all()
            assert len(sample.boxes) <= order.object_slots
    assert len({order.canvas for order in orders}) <= 5
    assert len({order.object_slots for order in orders}) <= 2


def test_one_crowded_picture_does_not_widen_every_batch():
    plan = plan_of({"compile": True}, labels_only([(99, 99)] * 100, [50, 60] * 49 + [70, 3000]))
    slots = Counter(plan.order(step).object_slots for step in range(25))
    assert slots[3000] <= 2 and slots[60] + slots[3000] == 25


def test_evaluation_shows_each_picture_once_on_a_canvas_of_its_own_size():
    config = InputConfig(short_side=64, long_side=128)
    orders = list(evaluation_orders(SPLIT, config, 3, 20_000))
    assert sorted(sample.image for order in orders for sample in order.samples) == [*range(50)]
    assert max(len(order.samples) for order in orders) == 3
    for order in orders:
        assert len(order.samples) * np.prod(order.canvas) <= 20_000
        assert {config.canvas(*sample.view.size) for sample in order.samples} == {order.canvas}
        assert not any(sample.view.flip for sample in order.samples)


def test_repeat_factors_follow_the_rarest_class():
    # Of 1,000 pictures, 10 show class 1, 160 class 2, and one has class 1 as a crowd alone.
    labels = [0, 1] * 10 + [2] * 160 + [0] * 828 + [1]
    split = labels_only([(9, 9)] * 1000, [2] * 10 + [1] * 989 + [0], labels, [0] * 1008 + [1])
    times = np.bincount(epoch_images(split, AugmentConfig(repeat_threshold=0.36), seed=0))
    assert set(times[:10]) == {6}  # the root of 0.36 / 0.01
    assert set(times[10:170]) == {1, 2} and times[10:170].mean() == pytest.approx(1.5, abs=0.1)
    assert set(times[170:]) == {1}
    assert epoch_images(split, AugmentConfig(), seed=0).tolist() == [*range(1000)]


def test_a_crowded_picture_is_repeated_by_the_root_of_its_objects():
    split = labels_only([(9, 9)] * 6, [2, 2, 2, 0, 1, 32])
    times = np.bincount(epoch_images(split, AugmentConfig(repeat_crowded=True), seed=0))
    assert times.tolist() == [1, 1, 1, 1, 1, 4]


@pytest.mark.parametrize(("focus", "least", "most"), [(0.0, 0, 0.1), (1.0, 0.45, 0.6)])
def test_a_focused_window_shows_each_class_equally_often(focus, least, most):
    corners = np.array([[50 + 90 * n, 100] for n in range(9)] + [[900, 900]], float)
    split = labels_only([(1000, 1000)], [10], [0] * 9 + [1])
    split = replace(split, boxes=np.hstack([corners, corners + 20]))
    keys = {"model.input.short_side": 1000, "augment.crop": [64, 64], "augment.focus": focus}
    plan = plan_of(keys, split)
    views = [sample.view for step in range(100) for sample in plan.order(step).samples]
    offsets = corners - np.array([view.corner[::-1] for view in views])[:, None]
    shown = ((offsets >= 0) & (offsets <= 64 - 20)).all(2)
    assert least <= shown[:, -1].mean() <= most
    assert shown.any(1).all() == bool(focus)
