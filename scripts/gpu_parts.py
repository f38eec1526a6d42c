"""The parts of gpu_check.py. Each yields figures as it gets them, and raises if it fails."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch.profiler import profile, supported_activities
from torch.utils._pytree import tree_map_only

from frcnn.cli.main import main as frcnn_command
from frcnn.devices import has_fast_bf16
from frcnn.files import write_atomically
from frcnn.model_file import read_model
from frcnn.ops.boxes import iou
from frcnn.structures import Detections
from scripts.benchmarks import loader, peer, step
from scripts.benchmarks.harness import Job, Settings, interleaved
from scripts.benchmarks.workload import Workload, workload

Figures = Iterator[dict[str, Any]]
Part = Callable[[str, Path], Figures]  # given the device's type, and a scratch folder

LEAST_AP50 = 0.85
# A loss's largest relative error, and the least share of detections found again. In float32,
# rounding can swap two proposals and so change the sample.
AGREEMENT = {torch.float64: (1e-6, 0.99), torch.float32: (5e-2, 0.9)}
MODELS = {"cuda": ("resnet50", (608, 800)), "cpu": ("resnet18", (96, 128))}
BATCHES = {"cuda": (2, 16), "cpu": (2,)}
ROUNDS = {"cuda": (20, 5), "cpu": (1, 1)}  # timed, and before that to compile and record
PROFILE_ROWS = 30


def checks(device: str) -> dict[str, Part]:
    """The quickest come first. Compiling leaves kernels in PyTorch's cache, for the timings."""
    parts: dict[str, Part] = {"agreement": agreement}
    parts |= {f"train {name}": partial(train, name, False) for name in ("fp32", "bf16", "fp16")}
    parts |= {"tests": tests, "train compiled": partial(train, "auto", True)}
    return parts | {f"compile, batch {n}": partial(first_compiled_step, n) for n in BATCHES[device]}


def timings(device: str) -> dict[str, Part]:
    parts: dict[str, Part] = {
        f"{'compiled' if compiled else 'eager'} step, batch {n}": partial(speed, n, compiled)
        for compiled in (False, True)
        for n in BATCHES[device]
    }
    return parts | {"loader": loading}


def tests(device: str, folder: Path) -> Figures:
    # Collecting only these files spares importing the rest of the suite and its dependencies.
    files = [f for f in Path("tests").rglob("test_*.py") if "mark.gpu" in f.read_text("utf-8")]
    outcomes = {}

    class Recorder:
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if report.when == "call" or not report.passed:
                outcomes[report.nodeid] = report.longreprtext if report.failed else report.outcome

    options = ["-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    status = pytest.main([*options, *map(str, files)], [Recorder()])
    passed = list(outcomes.values()).count("passed")
    yield {"tests": outcomes, "summary": f"{passed} of {len(outcomes)} ran and passed"}
    assert status == 0 and (passed or device == "cpu")


def train(precision: str, compiled: bool, device: str, folder: Path) -> Figures:
    """The generated shapes, as `python train.py` learns them."""
    if precision == "bf16" and device == "cuda" and not has_fast_bf16(torch.device(device)):
        yield {"summary": "not run: this GPU has no bf16"}
        return
    keys = {"device": device, "precision": precision, "compile": compiled, "data.workers": 1}
    if device == "cpu":
        keys |= {"train.steps": 2, "train.validations": 1, "train.val_images": 4}
    words = [f"{key}={value}" for key, value in (keys | {"output": folder / "run"}).items()]
    assert frcnn_command(["train", *words]) == 0
    scores = json.loads((folder / "run" / "metrics.json").read_text("utf-8"))["coco"]
    yield {"scores": scores, "summary": f"AP50 {scores['AP50']:.3f}"}
    assert device == "cpu" or scores["AP50"] >= LEAST_AP50


def agreement(device: str, folder: Path) -> Figures:
    """Losses and detections on the device, beside the CPU's."""
    torch.backends.cudnn.allow_tf32 = False
    size = 128, 192
    file = step.write_peer_weights(folder, "resnet18", *size)
    inputs = step.as_batch(workload(None, 2, size))[:3]
    for dtype, (most_error, least_share) in AGREEMENT.items():
        (losses, found), (cpu_losses, cpu_found) = (
            _outputs(file, inputs, where, dtype) for where in (device, "cpu")
        )
        error = float((losses / cpu_losses - 1).abs().max())
        share = _share_found_again(cpu_found, found)
        summary = f"{dtype}: losses within {error:.0e}, {share:.0%} of detections the same"
        yield {str(dtype): {"loss_error": error, "same_detections": share}, "summary": summary}
        assert error <= most_error and share >= least_share


@torch.no_grad()
def _outputs(file: Path, inputs: Any, device: str, dtype: torch.dtype) -> Any:
    detector = read_model(file).build().to(device, dtype)
    inputs = tree_map_only(
        torch.Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), inputs
    )
    losses = torch.stack(list(detector.train().losses(*inputs)[0].values())).sum(1)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, (losses, detector.eval()(inputs[0])))


def _share_found_again(expected: Detections, found: Detections) -> float:
    same = iou(expected.boxes[:, :, None], found.boxes[:, None]) > 0.99
    same &= (expected.scores[..., None] - found.scores[:, None]).abs() < 1e-3
    same &= (expected.labels[..., None] == found.labels[:, None]) & found.valid[:, None]
    return float(same.any(2)[expected.valid].float().mean())


def first_compiled_step(batch: int, device: str, folder: Path) -> Figures:
    job, _ = _training(batch, True, device, folder)
    start = time.monotonic()
    job()
    yield {"summary": f"{time.monotonic() - start:.0f} s to the first update"}


def speed(batch: int, compiled: bool, device: str, folder: Path) -> Figures:
    """The benchmark's training step beside torchvision's, which uses AMP on a GPU."""
    ours, work = _training(batch, compiled, device, folder)
    theirs = peer.training(MODELS[device][0], work, device)
    rounds, warmup = ROUNDS[device]
    seconds = interleaved(ours, theirs, rounds=rounds, warmup=warmup)
    rate, peer_rate = (batch / each for each in seconds)
    yield {
        "model": "{}-FPN at {}".format(*MODELS[device]),
        "images_per_second": rate,
        "torchvision_images_per_second": peer_rate,
        "summary": f"{rate:.1f} images/s, {rate / peer_rate:.2f}x torchvision",
    }
    yield {"profile": _profile(ours)}


def _training(batch: int, compiled: bool, device: str, folder: Path) -> tuple[Job, Workload]:
    backbone, size = MODELS[device]
    detector = read_model(step.write_peer_weights(folder, backbone, *size)).build()
    work = workload(None, batch, size)
    return step.training(detector, work, device, compiled), work


def _profile(job: Job) -> dict[str, list[dict[str, Any]]]:
    """Where one step's time goes, on the host and on the device."""
    with profile(activities=supported_activities()) as profiler:
        job()
    events, tables = profiler.key_averages(), {}
    for side, column in {"host": "self_cpu_time_total", "device": "self_device_time_total"}.items():
        rows = [{"name": e.key, "calls": e.count, "ms": getattr(e, column) / 1e3} for e in events]
        longest = sorted(rows, key=lambda row: -row["ms"])[:PROFILE_ROWS]
        tables[side] = [row for row in longest if row["ms"]]
    return tables


def loading(device: str, folder: Path) -> Figures:
    rows = []
    for row in loader.run(Settings(quick=device == "cpu")):
        rows.append(row._asdict() | {"ratio": row.ratio})
        yield {"rows": rows, "summary": f"{rows[0]['ratio']:.1f}x torchvision a core"}


def main(name: str, device: str, folder: Path) -> None:
    figures: dict[str, Any] = {}
    for more in (checks(device) | timings(device))[name](device, folder):
        figures |= more
        write_atomically(folder / "figures.json", json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
