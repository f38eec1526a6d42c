"""A recipe's length and rate, when the user changes its batch size or its length."""

import logging
import math
from itertools import pairwise

from frcnn.config.run import Request, RunConfig
from frcnn.config.section import Tree
from frcnn.errors import UserError
from frcnn.recipe.choices import as_overrides

log = logging.getLogger(__name__)

LENGTHS = ("train.minutes", "train.steps", "train.epochs")
MOST_WARMUP = 0.2  # of a run that is shorter than its recipe meant


def with_one_length(request: Request) -> Tree:
    """All given keys. A length on the command line replaces the recipe's."""
    typed = [key for key in LENGTHS if request.typed.get(key) is not None]
    if len(typed) > 1:
        raise UserError(f"Give only one of {' and '.join(typed)}.")
    length = next(iter(typed or [k for k in LENGTHS if request.recipe.get(k) is not None]), None)
    given = request.recipe | request.typed
    return {key: value for key, value in given.items() if key not in LENGTHS or key == length}


def rate_factor(optimiser: str, batch_ratio: float) -> float:
    """SGD's rate follows the batch size, and Adam's its square root."""
    return batch_ratio if optimiser == "sgd" else math.sqrt(batch_ratio)


def rescaled_for_batch(request: Request, config: RunConfig) -> Tree:
    """The recipe's rate and steps for the batch size in use, so that it sees as many pictures."""
    ratio = _batch_ratio(request, config)
    if ratio == 1:
        return {}
    changes: Tree = {
        "optim.lr": float(f"{config.optim.lr * rate_factor(config.optim.name, ratio):.6g}"),
        "optim.warmup_steps": round(config.optim.warmup_steps / ratio),
        "optim.hold_steps": round(config.optim.hold_steps / ratio),
        "train.steps": config.train.steps and math.ceil(config.train.steps / ratio),
    }
    changes = {
        k: v for k, v in changes.items() if v and k in request.recipe and k not in request.typed
    }
    if changes:
        log.info("The batch is %g times the recipe's, so:\n    %s", ratio, as_overrides(changes))
    return changes


def warmup_for(request: Request, config: RunConfig, steps: int, steps_per_epoch: int) -> int:
    """The warm-up, shrunk in proportion if the run is shorter than the recipe's."""
    recipe, warmup = request.recipe, config.optim.warmup_steps
    if "optim.warmup_steps" in request.typed:
        return warmup
    if meant := _recipe_steps(request, config):
        return round(warmup * min(1, steps / meant))
    meant = (recipe.get("train.epochs") or 0) * steps_per_epoch or steps
    return round(min(warmup, MOST_WARMUP * meant) * min(1, steps / meant))


def hold_for(request: Request, config: RunConfig, steps: int) -> int:
    """The steps before the rate falls, in proportion to the recipe's length."""
    meant = _recipe_steps(request, config)
    if "optim.hold_steps" in request.typed or not meant:
        return config.optim.hold_steps
    return round(config.optim.hold_steps * steps / meant)


def corrections_for(request: Request, config: RunConfig, steps: int) -> tuple[tuple[int, int], ...]:
    """Those of a stored config belong to its own step count."""
    if "train.corrections" not in request.typed and steps != request.recipe.get("train.steps"):
        return ()
    corrections = config.train.corrections
    for (step, count), (later, _) in pairwise([*corrections, (steps, steps)]):
        if step >= min(count, later):
            raise UserError(
                f"train.corrections: step {step} must be below its count, the next step and "
                "train.steps. train.corrections=[] does without them."
            )
    return corrections


def _recipe_steps(request: Request, config: RunConfig) -> int:
    """The recipe's steps at the batch size in use; 0 if it gives none."""
    return math.ceil((request.recipe.get("train.steps") or 0) / _batch_ratio(request, config))


def _batch_ratio(request: Request, config: RunConfig) -> float:
    return config.train.batch_size / request.recipe.get("train.batch_size", config.train.batch_size)
