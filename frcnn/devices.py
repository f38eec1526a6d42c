"""Choosing the device and the precision, and saying why one cannot be had."""

import functools
import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from frcnn.errors import UserError

Tensors = TypeVar("Tensors", bound=tuple)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """`name` is auto, cpu, cuda or cuda:N. Under torchrun each rank takes its own GPU."""
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if name != "auto" and not (kind == "cuda" and (number.isdecimal() or name == "cuda")):
        raise UserError(f"device={name} is not known. Use auto, cpu, cuda or cuda:N.")
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available:
        index, count = int(number or local_rank), torch.cuda.device_count()
        if index >= count:
            raise UserError(f"device={name} needs GPU {index}, but only {count} can be seen.")
        return torch.device("cuda", index)
    if torch.version.cuda and complaints and _lists_a_gpu():
        # Falling back here would turn an hour's run into a week's.
        raise UserError(
            f"A GPU is there, but PyTorch {torch.__version__} cannot use it: "
            f"{complaints[0].message}\nUpdate the driver, install a PyTorch built for it, or set "
            "device=cpu."
        )
    if name != "auto":
        reason = (
            "no GPU can be seen" if torch.version.cuda else "this PyTorch is built without CUDA"
        )
        raise UserError(
            f"device={name} was asked for, but {reason}. Use device=cpu or device=auto."
        )
    return torch.device("cpu")


def _lists_a_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return bool(tool and b"GPU" in subprocess.run([tool, "-L"], capture_output=True).stdout)


def usable_cores() -> int:
    """Those that this process may run on, which under a scheduler are not all."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bf16; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def training_precision(name: str, device: torch.device) -> str:
    if name == "auto" and device.type == "cuda":
        return "bf16" if has_fast_bf16(device) else "fp16"
    return "fp32" if name == "auto" else name


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """`auto` is float32 here, so that a model file gives the same answers on every device."""
    dtype = DTYPES.get(precision, torch.float32)
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)


@contextmanager
def tuned_convolutions(wanted: bool) -> Iterator[None]:
    """Within this, cuDNN times its kernels on each new shape. That pays only if shapes repeat."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = before or wanted
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def is_out_of_memory(error: Exception) -> bool:
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or "can't allocate memory" in str(error) or "out of memory" in str(error)


def moved(tensors: Tensors, device: torch.device) -> Tensors:
    """A named tuple of tensors on `device`. Copies from pinned memory do not block."""
    return type(tensors)(*(_copied(t, device) if isinstance(t, Tensor) else t for t in tensors))


def _copied(tensor: Tensor, device: torch.device) -> Tensor:
    """On a stream of its own, the copy runs while the GPU is still at the step before."""
    if device.type != "cuda" or not tensor.is_pinned():
        return tensor.to(device, non_blocking=True)
    computing, copying = torch.cuda.current_stream(device), _copy_stream(device)
    with torch.cuda.stream(copying):
        copy = tensor.to(device, non_blocking=True)
    computing.wait_stream(copying)
    copy.record_stream(computing)  # or a later copy could take its memory while it is being read
    return copy


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
