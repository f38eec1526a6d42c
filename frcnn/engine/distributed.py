"""The ranks of a job under torchrun. A lone process is a job of one rank."""

import atexit
import ctypes
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from frcnn.devices import choose_device, usable_cores
from frcnn.errors import UserError
from frcnn.models.norms import Norm

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1
    count_here: int = 1  # on this machine
    hosts: Any = None  # a Gloo group, over which decisions travel with no wait for a GPU

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def workers(self, given: int | None) -> int:
        """Loader processes for this rank. Without a GPU, cores are better spent on the model."""
        cores = usable_cores() // self.count_here
        usual = min(14, max(1, cores - 2)) if self.device.type == "cuda" else cores // 8
        return usual if given is None else given

    def share_of(self, items: int) -> slice:
        return slice(items * self.rank // self.count, items * (self.rank + 1) // self.count)

    def sum_(self, tensor: Tensor) -> None:
        if self.count > 1:
            with _in_touch():
                dist.all_reduce(tensor)

    def copy_from_first_(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.count > 1 else []:
            dense = tensor.contiguous()
            with _in_touch():
                dist.broadcast(dense, 0)
            tensor.copy_(dense)

    def largest(self, *values: int) -> list[int]:
        """The maximum of each over all ranks. Every rank acts on it, so all act together."""
        agreed = torch.tensor(values, dtype=torch.int64)
        if self.count > 1:
            with _in_touch():
                dist.all_reduce(agreed, dist.ReduceOp.MAX, self.hosts)
        return agreed.tolist()

    def from_first(self, value: T) -> T:
        box = [value]
        if self.count > 1:
            with _in_touch():
                dist.broadcast_object_list(box, 0, self.hosts)
        return box[0]

    def to_first(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list on the others."""
        values = [value] * self.count if self.is_first else []
        if self.count > 1:
            with _in_touch():
                dist.gather_object(value, values or None, 0, self.hosts)
        return values

    def synchronise_norms(self, model: nn.Module) -> bool:
        """Let `sync` norms pool their statistics over the ranks. Returns whether there are any."""
        norms = [m for m in model.modules() if isinstance(m, Norm) and m.kind == "sync"]
        if not norms or self.count == 1:
            return False
        if self.device.type == "cpu":
            raise UserError(
                "Synchronised normalisation over several ranks needs GPUs. On CPUs, set the "
                "model's norm keys (model.backbone.norm and the like) to frozen or group."
            )
        for norm in norms:
            norm.sum_over_ranks = _SumOverRanks.apply
        return True


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so its gradient is summed as well."""

    @staticmethod
    def forward(_context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return _SumOverRanks.forward(context, gradient)


@contextmanager
def _in_touch() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "DataLoader worker" in str(error):
            raise
        raise UserError(
            "Lost touch with another rank, whose own message gives the cause. The same command "
            "continues from the last saved state."
        ) from error


@contextmanager
def failing_as(ranks: Ranks) -> Iterator[None]:
    """Say which rank an error comes from, and let that rank leave without the others."""
    try:
        yield
    except Exception as error:
        if ranks.device.type == "cuda":
            atexit.unregister(dist.destroy_process_group)  # NCCL's may wait for the other ranks
        if isinstance(error, UserError) and not ranks.is_first:
            raise UserError(f"On rank {ranks.rank}: {error}") from error
        raise


def join_job(device_name: str) -> Ranks:
    """Join the job that torchrun describes in the environment, if there is one."""
    count = int(os.environ.get("WORLD_SIZE", 1))
    device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "TORCHELASTIC_RUN_ID" in os.environ and sys.platform == "linux":
        # Ranks have process groups of their own, so they would outlive a killed torchrun and
        # keep the folder's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if count == 1:
        return Ranks(device)
    # The group lasts as long as the process, so that the runs of a sweep share it.
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    hosts = dist.new_group(backend="gloo") if device.type == "cuda" else None
    return Ranks(device, dist.get_rank(), count, int(os.environ.get("LOCAL_WORLD_SIZE", 1)), hosts)
