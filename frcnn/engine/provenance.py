"""Where a run took place."""

import platform
import subprocess
import time
from importlib.metadata import version
from pathlib import Path

import torch

import frcnn
from frcnn.config.section import Tree
from frcnn.engine.distributed import Ranks


def provenance(ranks: Ranks, seed: int, command: str) -> Tree:
    libraries = {
        name: version(name) for name in ("torch", "torchvision", "timm", "numpy", "pillow")
    }
    on_gpu = ranks.device.type == "cuda"
    processor = f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}"
    return {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": command,
        "seed": seed,
        "git_commit": _git_commit(),
        "versions": {"frcnn": frcnn.__version__, "python": platform.python_version(), **libraries},
        "hardware": {
            "device": torch.cuda.get_device_name(ranks.device) if on_gpu else processor,
            "ranks": ranks.count,
            "threads": torch.get_num_threads(),
            "system": platform.platform(),
        },
    }


def _git_commit() -> str | None:
    """Of frcnn's own checkout, with "-dirty" if that has changes; None for an installed copy."""
    checkout = Path(frcnn.__file__).parents[1]
    if not (checkout / ".git").exists():
        return None
    command = [
        "git",
        "-C",
        str(checkout),
        "describe",
        "--always",
        "--dirty",
        "--abbrev=40",
        "--exclude=*",
    ]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None
