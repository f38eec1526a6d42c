import multiprocessing
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from frcnn.config.run import RunConfig
from frcnn.config.section import parse
from frcnn.data.batch_plan import TrainingPlan
from frcnn.data.loader import loading, make_batch, require_shared_memory
from frcnn.data.transforms import render
from frcnn.errors import UserError
from tests.data.scenes import coloured_boxes

FRAMES = [(40, 60), (30, 70), (50, 50)]
SETTINGS = {"train.batch_size": 3, "model.input.short_side": 40, "augment.brightness": 0.2}


def plan_of(split):
    return TrainingPlan(split, parse(RunConfig, SETTINGS))


@pytest.fixture
def plan(tmp_path):
    return plan_of(coloured_boxes(tmp_path, FRAMES, [0, 3, 1], crowd=[0, 1, 0, 1]))


def test_a_batch_holds_empty_and_crowded_pictures(plan):
    order = plan.order(0)
    images, truth, seeds, readable, problems = make_batch(order)
    assert images.pixels.shape == (3, 3, 64, 96) and readable.all() and not problems
    by_image = torch.tensor([sample.image for sample in order.samples]).argsort()
    assert truth.valid[by_image].tolist() == [[0, 0, 0], [1, 1, 1], [1, 0, 0]]
    assert truth.is_object[by_image].tolist() == [[0, 0, 0], [1, 0, 1], [0, 0, 0]]
    for row, sample in enumerate(order.samples):
        height, width = images.sizes[row]
        picture = images.pixels[row, :, :height, :width].permute(1, 2, 0)
        assert torch.equal(picture, render(sample.file, sample.view))
        assert truth.boxes[row, truth.valid[row]].tolist() == sample.boxes.tolist()
        assert truth.labels[row, truth.valid[row]].tolist() == sample.labels.tolist()
        assert seeds[row] == sample.seed


def test_a_batch_with_no_objects_keeps_one_empty_slot(tmp_path):
    truth = make_batch(plan_of(coloured_boxes(tmp_path, FRAMES, [0, 0, 0])).order(0)).truth
    assert truth.boxes.shape == (3, 1, 4) and not truth.valid.any() and truth.ignore is None


def test_an_unreadable_picture_is_marked_and_named(plan):
    order = plan.order(0)
    Path(order.samples[1].file).write_bytes(b"gone")
    batch = make_batch(order)
    assert batch.readable.tolist() == [True, False, True]
    assert len(batch.problems) == 1 and order.samples[1].file in batch.problems[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_workers_change_nothing_and_end_with_the_block(plan, workers):
    orders = [plan.order(step) for step in range(9)]
    generator, children = torch.get_rng_state(), set(multiprocessing.active_children())
    with loading(orders, workers, pin=False) as batches:
        for order, batch in zip(orders[:5], batches, strict=False):
            torch.testing.assert_close(batch[:4], make_batch(order)[:4], rtol=0, atol=0)
            assert batch.images.pixels.is_contiguous(memory_format=torch.channels_last)
    assert set(multiprocessing.active_children()) <= children
    assert torch.equal(torch.get_rng_state(), generator)


class Fatal:
    """Ends the worker that unpickles it."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_dead_worker_is_reported_with_the_usual_cause():
    with pytest.raises(UserError, match="(?s)worker died.*--shm-size"):
        with loading([Fatal()], 1, pin=False) as batches:
            next(batches)


def test_too_little_shared_memory_is_refused_at_the_start(plan, tmp_path, monkeypatch):
    monkeypatch.setattr("frcnn.data.loader.SHARED_MEMORY", str(tmp_path))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**20))
    order = plan.order(0)  # 54 KB
    for workers in (0, 4):
        require_shared_memory(order, workers)
    with pytest.raises(UserError, match="14 loader workers need.*has 1 MB free.*--shm-size"):
        require_shared_memory(order, 14)
