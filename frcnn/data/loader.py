"""Turning batch orders into tensors, in worker processes or in this one."""

import os
import shutil
import signal
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from frcnn.data.batch_plan import BatchOrder
from frcnn.data.transforms import render
from frcnn.errors import UserError
from frcnn.ops.resize import stack_on_canvas
from frcnn.signals import STOP_SIGNALS, stop_signals_held
from frcnn.structures import GroundTruth, Images

PREFETCH = 2  # batches that each worker keeps ready
SHARED_MEMORY = "/dev/shm"


class Batch(NamedTuple):
    images: Images
    truth: GroundTruth
    seeds: Tensor  # [B]
    readable: Tensor  # [B] False where a black picture stands in
    problems: list[str]  # why those could not be read


def make_batch(order: BatchOrder) -> Batch:
    count, slots = len(order.samples), order.object_slots
    boxes, labels = torch.zeros(count, slots, 4), torch.zeros(count, slots, dtype=torch.int64)
    valid, ignore = (torch.zeros(count, slots, dtype=torch.bool) for _ in range(2))
    readable = torch.ones(count, dtype=torch.bool)
    pictures, problems = [], []
    for row, sample in enumerate(order.samples):
        try:
            pictures.append(render(sample.file, sample.view))
        except UserError as error:
            pictures.append(torch.zeros(*sample.view.size, 3, dtype=torch.uint8))
            problems.append(str(error))
            readable[row] = False
        used = row, slice(len(sample.boxes))
        boxes[used], labels[used] = torch.from_numpy(sample.boxes), torch.from_numpy(sample.labels)
        valid[used], ignore[used] = True, torch.from_numpy(sample.ignore)
    truth = GroundTruth(boxes, labels, valid, ignore if order.has_ignore else None)
    seeds = torch.tensor([sample.seed for sample in order.samples])
    return Batch(stack_on_canvas(pictures, order.canvas), truth, seeds, readable, problems)


class _Batches(Dataset[Batch]):
    def __getitem__(self, order: BatchOrder) -> Batch:
        return make_batch(order)


@contextmanager
def loading(orders: Iterable[BatchOrder], workers: int, pin: bool) -> Iterator[Iterator[Batch]]:
    """The batches of `orders`, in their order. The workers end with the `with` block."""
    with warnings.catch_warnings(), stop_signals_held():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Batches(),
            batch_size=None,
            sampler=orders,
            num_workers=workers,
            collate_fn=_unchanged,  # type: ignore[arg-type]
            pin_memory=pin,
            prefetch_factor=PREFETCH if workers else None,
            worker_init_fn=_outlive_stop_signals,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        batches = iter(loader)
    try:
        yield batches
    except (RuntimeError, ConnectionError, EOFError) as error:
        # A worker's death is raised from a signal handler, wherever the trainer happens to be.
        if "DataLoader worker" not in str(error) and isinstance(error, RuntimeError):
            raise
        raise UserError(
            f"A loader worker died: {str(error).strip().splitlines()[-1]}\nThe usual cause is too "
            "little memory or shared memory: lower data.workers, or give Docker --shm-size=8g."
        ) from error
    finally:
        if workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]


def _unchanged(batch: Batch) -> Batch:
    return batch


def _outlive_stop_signals(_worker: int) -> None:
    """Schedulers signal every process of a job, but the trainer needs batches until it saves."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def require_shared_memory(order: BatchOrder, workers_here: int) -> None:
    """Workers hand batches over through shared memory, of which Docker gives only 64 MB."""
    if not workers_here or not os.path.isdir(SHARED_MEMORY):
        return
    batch_bytes = len(order.samples) * order.canvas[0] * order.canvas[1] * 3
    needed, free = (
        batch_bytes * workers_here * (PREFETCH + 2),
        shutil.disk_usage(SHARED_MEMORY).free,
    )
    if needed > free:
        raise UserError(
            f"{workers_here} loader workers need about {needed >> 20} MB of shared memory, and "
            f"{SHARED_MEMORY} has {free >> 20} MB free. Add --shm-size=8g to `docker run`, or "
            "lower data.workers."
        )
