"""The resume state: weights, optimiser and progress. Data order needs none, but the step."""

import logging
from pathlib import Path

import msgspec
from torch import Tensor

from frcnn.engine.run_dir import STATE, advice_to_start_anew
from frcnn.engine.step import TrainingStep
from frcnn.errors import UserError
from frcnn.model_file import read_tensors, write_tensors

log = logging.getLogger(__name__)


class Progress(msgspec.Struct):
    """The part of the resume state that is not tensors."""

    step: int = 0
    validated: int = 0  # the step of the last validation
    best_step: int = 0
    best_ap: float = -1.0
    seconds: float = 0.0  # spent so far, over all starts
    skipped_steps: int = 0
    skipped_images: int = 0
    curves: dict[str, list[tuple[int, float]]] = {}


def save_state(folder: Path, step: TrainingStep, progress: Progress) -> None:
    write_tensors(folder / STATE, _tensors(step), progress)


def restore_state(folder: Path, step: TrainingStep) -> Progress:
    """Give every rank the saved state, or else the first rank's fresh one.

    So other machines need not see the folder, nor draw the same random weights.
    """
    ranks, tensors = step.ranks, _tensors(step)
    progress = Progress()
    if ranks.is_first and (folder / STATE).exists():
        progress = _read_into(tensors, folder)
        log.info("Resumed from step %d.", progress.step)
    ranks.copy_from_first_(list(tensors.values()))
    return ranks.from_first(progress)


def _tensors(step: TrainingStep) -> dict[str, Tensor]:
    """Live views, so that copying into them keeps each tensor's memory layout."""
    model = {f"model/{name}": tensor for name, tensor in step.detector.state_dict().items()}
    return model | step.optimiser.state()


def _read_into(tensors: dict[str, Tensor], folder: Path) -> Progress:
    try:
        saved, progress = read_tensors(folder / STATE, Progress, "resume state")
    except UserError as error:
        raise UserError(f"{error}\n{advice_to_start_anew(folder)}") from error
    for name, tensor in tensors.items():
        if name in saved and saved[name].shape == tensor.shape:
            tensor.copy_(saved[name])
        elif name != "loss_scale":  # the last machine may not have used fp16
            raise UserError(
                f"{folder / STATE} does not fit this run's model: {name} differs.\n"
                + advice_to_start_anew(folder)
            )
    return progress
