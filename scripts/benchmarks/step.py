"""A training step and a prediction, beside torchvision's with the same weights and pictures."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import frcnn
from frcnn.allocator import keep_freed_memory
from frcnn.config.run import RunConfig, TrainConfig
from frcnn.data.loader import Batch
from frcnn.engine.distributed import join_job
from frcnn.engine.step import TrainingStep
from frcnn.model_file import read_model, write_model
from frcnn.models.detector import Detector
from frcnn.structures import GroundTruth, Images
from frcnn.torchvision_models import convert_state_dict
from scripts.benchmarks import peer
from scripts.benchmarks.harness import Job, Row, Settings, in_fresh_process, interleaved_apart
from scripts.benchmarks.workload import Workload, workload

CASES = {"resnet18": (480, 640), "resnet50": (608, 800)}
QUICK_CASES = {"resnet18": (96, 128)}


def run(settings: Settings) -> Iterator[Row]:
    for backbone, size in (QUICK_CASES if settings.quick else CASES).items():
        with tempfile.TemporaryDirectory() as scratch:
            file = write_peer_weights(Path(scratch), backbone, *size)
            for batch in (2,) if settings.device == "cpu" or settings.quick else (2, 16):
                yield from _train(backbone, file, workload(settings.data, batch, size), settings)
            yield _predict(backbone, file, workload(settings.data, 1, size), settings)


def write_peer_weights(folder: Path, backbone: str, short_side: int, long_side: int) -> Path:
    state = peer.build(backbone, short_side, long_side).state_dict()
    sides = {"input.short_side": short_side, "input.long_side": long_side}
    write_model(folder / "model.safetensors", convert_state_dict(state, overrides=sides))
    return folder / "model.safetensors"


def rounds(settings: Settings) -> dict[str, int]:
    if settings.quick:
        return {"rounds": 1, "warmup": 0}
    return {"rounds": 5, "warmup": 2} if settings.device == "cpu" else {"rounds": 20, "warmup": 5}


def _train(backbone: str, file: Path, work: Workload, settings: Settings) -> Iterator[Row]:
    device, name = settings.device, f"train {_describe(backbone, work)}"
    builders = {name: partial(_stored_training, file, work, device)}
    if device != "cpu" and not settings.quick:
        builders[f"{name}, compiled"] = partial(_stored_training, file, work, device, compile=True)
    *costs, theirs = interleaved_apart(
        *builders.values(), partial(peer.training, backbone, work, device), **rounds(settings)
    )
    for label, ours in zip(builders, costs, strict=True):
        yield Row(label, "s", ours.seconds, theirs.seconds, "torchvision")
        yield Row(f"{label}, peak", "MB", ours.megabytes, theirs.megabytes, "torchvision")
    if device == "cpu":
        idle = in_fresh_process(partial(exec, "import torchvision")).megabytes
        beyond = costs[0].megabytes - idle, theirs.megabytes - idle
        yield Row(f"{name}, peak less `import torchvision`", "MB", *beyond, "torchvision")


def _predict(backbone: str, file: Path, work: Workload, settings: Settings) -> Row:
    ours, theirs = interleaved_apart(
        partial(_inference, file, work, settings.device),
        partial(peer.inference, backbone, work, settings.device),
        **rounds(settings),
    )
    name = f"predict {_describe(backbone, work)}"
    return Row(name, "s", ours.seconds, theirs.seconds, "torchvision")


def _describe(backbone: str, work: Workload) -> str:
    return "{}-FPN, {} x {}x{}".format(backbone, *work.pixels.shape)


def as_batch(work: Workload) -> Batch:
    pixels, boxes, labels = map(torch.from_numpy, work)
    count = len(pixels)
    images = Images(pixels.permute(0, 3, 1, 2), torch.tensor([pixels.shape[1:3]] * count))
    truth = GroundTruth(boxes, labels, torch.ones_like(labels, dtype=torch.bool))
    return Batch(images, truth, torch.arange(count), torch.ones(count, dtype=torch.bool), [])


def training(detector: Detector, work: Workload, device: str, compile: bool = False) -> Job:
    """The trainer's own step: losses, gradients and the update."""
    keep_freed_memory()
    train = TrainConfig(batch_size=len(work.pixels))
    config = RunConfig(model=detector.config, train=train, compile=compile)
    step, batch = TrainingStep(detector, config, join_job(device)), as_batch(work)

    def job() -> None:
        assert step(batch, 0, peer.RATE).updated or step.precision == "fp16"

    return job


def _stored_training(file: Path, work: Workload, device: str, compile: bool = False) -> Job:
    return training(read_model(file).build(), work, device, compile)


def _inference(file: Path, work: Workload, device: str) -> Job:
    return partial(frcnn.load(file, device).predict, work.pixels, threshold=0)
