"""From JPEG files to a padded batch on one core, beside torchvision's reference pipeline."""

import itertools
import multiprocessing
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from frcnn.allocator import keep_freed_memory
from frcnn.config.model import InputConfig, ModelConfig
from frcnn.config.run import RunConfig, TrainConfig
from frcnn.data.batch_plan import TrainingPlan
from frcnn.data.dataset import load_dataset
from frcnn.data.loader import loading, make_batch
from frcnn.devices import usable_cores
from scripts.benchmarks import peer
from scripts.benchmarks.harness import Job, Row, Settings, interleaved_apart
from scripts.benchmarks.workload import workload, write_split

BATCH = 2
SIDES = 800, 1333
CASES = {(480, 640): 32, (3000, 4000): 2}  # height and width: pictures
QUICK_CASES = {(96, 128): 2}


def run(settings: Settings) -> Iterator[Row]:
    for size, count in (QUICK_CASES if settings.quick else CASES).items():
        with tempfile.TemporaryDirectory() as root:
            write_split(Path(root), "train", workload(settings.data, count, size))
            yield from _rows(root, size, count, settings)


def _rows(root: str, size: tuple[int, int], count: int, settings: Settings) -> Iterator[Row]:
    builders = [partial(_frcnn, root, SIDES), partial(_torchvision, root, SIDES)]
    # The reference resizes inside its model, so on a GPU its workers are spared that.
    as_stored = size[0] < SIDES[0] and not settings.quick
    if as_stored:
        builders += [partial(_frcnn, root, size), partial(_torchvision, root, None)]
    costs = interleaved_apart(*builders, rounds=1 if settings.quick else 7)
    ours, theirs, *unresized = (1e3 * cost.seconds / count for cost in costs)
    name = "load {}x{}".format(*size)
    yield Row(f"{name}, resized, a picture", "ms", ours, theirs, "torchvision")
    if as_stored:
        yield Row(f"{name}, not resized, a picture", "ms", *unresized, "torchvision's loader alone")
        workers, steps = max(1, usable_cores() - 2), 40 * count // BATCH
        (cost,) = interleaved_apart(
            partial(_with_workers, root, workers, steps), rounds=1, warmup=0
        )
        each = 1e3 * cost.seconds / (steps * BATCH)
        yield Row(f"{name}, resized, a picture from {workers} workers", "ms", each)


def _plan(root: str, sides: tuple[int, int]) -> TrainingPlan:
    torch.set_num_threads(1)
    keep_freed_memory()
    config = RunConfig(model=ModelConfig(InputConfig(*sides)), train=TrainConfig(batch_size=BATCH))
    return TrainingPlan(load_dataset(root).select("train"), config)


def _frcnn(root: str, sides: tuple[int, int]) -> Job:
    plan = _plan(root, sides)
    return lambda: all(make_batch(plan.order(step)) for step in range(plan.steps_per_epoch))


def _with_workers(root: str, workers: int, steps: int) -> Job:
    """Starting the workers and the way through shared memory are included."""
    multiprocessing.set_start_method(None, force=True)  # as in training, not the harness's "spawn"
    plan = _plan(root, SIDES)

    def job() -> None:
        with loading(map(plan.order, itertools.count()), workers, pin=False) as batches:
            all(itertools.islice(batches, steps))

    return job


def _torchvision(root: str, sides: tuple[int, int] | None) -> Job:
    torch.set_num_threads(1)
    batches = peer.loader(root, BATCH, workers=0)
    if sides is None:
        return lambda: all(batches)
    transform = GeneralizedRCNNTransform(*sides, [0.0] * 3, [1.0] * 3)
    transform.normalize = lambda picture: picture  # frcnn leaves that to the model as well
    return lambda: all(transform(*map(list, zip(*pairs, strict=True))) for pairs in batches)
