"""`train.py` on picture files, loading and logging included, beside a reference-style loop."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from scripts.benchmarks.harness import Row, Settings
from scripts.benchmarks.peer import RATE
from scripts.benchmarks.step import write_peer_weights
from scripts.benchmarks.workload import Workload, workload, write_split

ROOT = Path(__file__).parents[2]
BACKBONE, BATCH = "resnet50", 2
WARMUP = 2  # steps


def run(settings: Settings) -> Iterator[Row]:
    steps = 3 if settings.quick else 8 if settings.device == "cpu" else 60
    sides = (96, 160) if settings.quick else (800, 1333)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        work = workload(settings.data, BATCH * steps, (480, 640))
        write_split(folder / "data", "train", work)
        write_split(folder / "data", "val", Workload(*(part[:1] for part in work)))
        ours = _frcnn(folder, sides, steps, settings.device)
        theirs = _torchvision(folder, sides, settings.device)
    name, peer = f"train.py experiment=coco_torchvision_v1, batch {BATCH}", "torchvision"
    per_step = ((ends[-1] - ends[WARMUP - 1]) / (steps - WARMUP) for ends in (ours, theirs))
    yield Row(f"{name}, a step", "s", next(per_step), next(per_step), peer)
    yield Row(f"{name}, launch to first update", "s", ours[0], theirs[0], peer)


def _frcnn(folder: Path, sides: tuple[int, int], steps: int, device: str) -> list[float]:
    """The seconds from the launch to the end of each step."""
    keys = {
        "experiment": "coco_torchvision_v1",
        "init": write_peer_weights(folder, BACKBONE, *sides),
        "data.root": folder / "data",
        "data.train": "train",
        "data.val": "val",
        "model.input.short_side": sides[0],
        "model.input.long_side": sides[1],
        "optim.lr": RATE,
        "train.batch_size": BATCH,
        "train.steps": steps,
        "train.log_steps": 1,
        "train.validations": 1,
        "device": device,
        "output": folder / "run",
    }
    start = time.time()
    _python("train.py", *(f"{key}={value}" for key, value in keys.items()))
    events = EventAccumulator(str(folder / "run" / "tensorboard")).Reload()
    return [event.wall_time - start for event in events.Scalars("speed/images_per_second")]


def _torchvision(folder: Path, sides: tuple[int, int], device: str) -> list[float]:
    arguments = str(folder / "data"), BACKBONE, sides, BATCH, device
    start = time.time()
    printed = _python("-c", f"from scripts.benchmarks.peer import epoch; epoch{arguments!r}")
    return [float(line.split()[1]) - start for line in printed.splitlines() if line[:5] == "step "]


def _python(*arguments: str) -> str:
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout
