"""Tiny training runs, and what they leave in their folders."""

from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from frcnn.config.section import Tree
from frcnn.data.synthetic import Scene, write_shapes
from frcnn.engine.resume import Progress
from frcnn.engine.step import TrainingStep
from frcnn.model_file import read_tensors
from frcnn.recipe.choices import as_overrides
from tests.tiny_models import SMALL

SCENE = Scene(64, 96, objects=(0, 3), sizes=(16, 40))
TINY = {f"model.{key}": value for key, value in SMALL.items()} | {
    "fit": False,
    "device": "cpu",
    "model.backbone.pretrained": False,
    "model.backbone.norm": "group",
    "model.backbone.frozen_stride": 0,
    "model.rpn.samples": 32,
    "model.rpn.train_top_n": 30,
    "model.roi.samples": 16,
    "data.workers": 0,
    "optim.lr": 0.01,
    "optim.warmup_steps": 2,
    "optim.ema": 0.9,
    "train.batch_size": 4,
    "train.steps": 6,
    "train.validations": 2,
    "train.log_steps": 1,
}
EVERY_STEP = {"train.save_minutes": 1e-9}


def write_data(root: Path, val: int = 5) -> Path:
    """Ten pictures to train on, so that the third step ends an epoch."""
    return write_shapes(root, {"train": 10} | ({"val": val} if val else {}), SCENE)


def command(data: Path, output: Path | str, changes: Tree | None = None) -> list[str]:
    """With no validation split nothing is held out, which spares a test the report."""
    keys = TINY | {"data.root": str(data), "output": str(output), "data.holdout": 0.0}
    return ["train", *(as_overrides({k: v}) for k, v in (keys | (changes or {})).items())]


def before_step(patch, step, action):
    """Call `action(the TrainingStep, the batch)` once `step` steps are made."""
    original = TrainingStep.__call__

    def call(self, batch, made, rate):
        if made == step:
            action(self, batch)
        return original(self, batch, made, rate)

    patch(TrainingStep, "__call__", call)


def spoil_losses(patch, steps):
    """At these steps, counted from 0, the first picture's roi_box loss is NaN."""

    def spoil(step, _batch):
        def spoilt(*arguments):
            step.losses = original
            losses, counts = original(*arguments)
            factors = torch.ones_like(losses["roi_box"])
            factors[0] = torch.nan
            return losses | {"roi_box": losses["roi_box"] * factors}, counts

        original, step.losses = step.losses, spoilt

    for step in steps:
        before_step(patch, step, spoil)


def progress(folder: Path) -> Progress:
    return read_tensors(folder / "resume.safetensors", Progress, "resume state")[1]


def largest_gap(first: Path, second: Path, name: str = "resume.safetensors") -> float:
    """Between the tensors of two runs."""
    ours, theirs = (load_file(folder / name) for folder in (first, second))
    assert ours.keys() == theirs.keys()
    return float(np.max([np.abs(ours[key] - theirs[key]).max() for key in ours]))


def board(folder: Path) -> EventAccumulator:
    """What TensorBoard shows."""
    return EventAccumulator(str(folder / "tensorboard"), {"scalars": 0, "images": 0}).Reload()


def logged_steps(folder: Path, tag: str = "loss/total") -> list[int]:
    return [event.step for event in board(folder).Scalars(tag)]


def contents(folder: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
