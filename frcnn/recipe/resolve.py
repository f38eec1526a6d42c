"""The whole config of a new run."""

import math
import os

from frcnn.annotations import Annotations
from frcnn.config.model import ModelConfig
from frcnn.config.run import Request, RunConfig
from frcnn.config.section import Tree, to_flat, updated
from frcnn.data.repeat_sampling import epoch_images
from frcnn.recipe.choices import Choices
from frcnn.recipe.density import room_for_objects
from frcnn.recipe.fit import fit
from frcnn.recipe.length import (
    corrections_for,
    hold_for,
    rescaled_for_batch,
    warmup_for,
    with_one_length,
)
from frcnn.recipe.tiers import Machine

USUAL_EPOCHS = 12
# What `init` brings: all that its weights depend on. The other keys say how to train and test.
_ARCHITECTURE = (
    *("input.mean", "input.std", "input.canvas_multiple", "backbone.name", "backbone.strides"),
    *("backbone.norm_eps", "neck.", "anchors.", "rpn.convs", "rpn.delta_weights"),
    *("roi.delta_weights", "roi.pool", "roi.aligned", "roi.canonical_size", "roi.head"),
    *("roi.convs", "roi.norm", "roi.layers", "roi.width", "roi.class_specific_boxes"),
    *("roi.cascade_ious", "backbone.norm"),
)
_REFITTED = {"model.anchors.sizes", "model.anchors.ratios"}  # if they miss the new objects


def resolve(
    request: Request,
    train: Annotations,
    val: Annotations | None,
    machine: Machine,
    start: ModelConfig | None = None,
) -> RunConfig:
    """Later layers win: defaults, fitted rules, the recipe, `start`'s architecture, typed keys.

    Under `train.minutes` the step count and warm-up are left for the trainer to measure.
    """
    brought = {f"model.{key}": value for key, value in (to_flat(start) if start else {}).items()}
    # A file that names `init` itself, as a stored config.yaml does, means the keys beside it.
    firm = request.typed if "init" in request.typed else request.recipe | request.typed
    architecture = {
        key: value
        for key, value in brought.items()
        if key.removeprefix("model.").startswith(_ARCHITECTURE) and key not in firm
    }
    choices = Choices(with_one_length(request) | architecture)
    if request.recipe.get("fit", True):  # an experiment means its defaults too
        choices.chosen |= brought
    if choices.config.fit:
        for key in _REFITTED & architecture.keys():
            choices.chosen[key] = choices.given.pop(key)
        fit(choices, train, machine, start)
    if val is not None:
        _make_room(choices, val)
    config = choices.config
    config = updated(config, rescaled_for_batch(request, config))
    config.model.check()
    return updated(config, _in_steps(request, config, train) | _for_rerun(config))


def _make_room(choices: Choices, val: Annotations) -> None:
    room = room_for_objects(choices.config.model, val)
    choices.offer({f"model.{k}": v for k, v in room.items()}, "Validation pictures are crowded")


def _in_steps(request: Request, config: RunConfig, train: Annotations) -> Tree:
    if config.train.minutes:
        return {"train.corrections": ()}
    images = len(epoch_images(train, config.augment, config.seed))
    per_epoch = math.ceil(images / config.train.batch_size)
    steps = config.train.steps or math.ceil((config.train.epochs or USUAL_EPOCHS) * per_epoch)
    return {
        "train.steps": steps,
        "train.epochs": None,
        "train.corrections": corrections_for(request, config, steps),
        "optim.warmup_steps": warmup_for(request, config, steps, per_epoch),
        "optim.hold_steps": hold_for(request, config, steps),
    }


def _for_rerun(config: RunConfig) -> Tree:
    """So that config.yaml gives this very run again, from any folder."""
    paths = {"data.root": config.data.root, "init": config.init}
    found = {
        key: os.path.abspath(path) for key, path in paths.items() if path and os.path.exists(path)
    }
    return found | {"fit": False}
