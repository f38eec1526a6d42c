"""Which pictures train, which validate, and which are scored."""

import hashlib
import logging
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from msgspec import structs

from frcnn.annotations import Annotations
from frcnn.config.run import DataConfig
from frcnn.data.dataset import Dataset
from frcnn.data.problems import counted, error, listed, raise_errors
from frcnn.data.selection import fingerprint, subset, without
from frcnn.data.split_names import split_kind
from frcnn.data.tree import fold, stem
from frcnn.data.yolo import UNIT_FRAME
from frcnn.errors import UserError

__all__ = ["HELD_OUT", "evaluation_split", "fingerprint", "subset", "training_splits"]

log = logging.getLogger(__name__)
HELD_OUT = "held-out"  # the name of a validation split that was taken from training


def training_splits(
    dataset: Dataset, config: DataConfig, fallback: bool | Collection[str] = False
) -> tuple[Annotations, Annotations | None]:
    """The training split, and the validation split if there is one or one can be held out.

    `fallback` says which of the keys "train" and "val" came from a recipe (True: both). Where the
    data lacks the splits that those name, the usual ones are taken.
    """
    from_recipe = ("train", "val") if fallback is True else fallback or ()
    named = {"train": config.train, "val": config.val}
    for key, name in named.items():
        if name and key in from_recipe and not dataset.has(name):
            log.info("The data has no split %s, so data.%s is the usual one.", name, key)
            named[key] = None
    names = {
        "data.train": named["train"] or _usual_training(dataset, named["val"]),
        "data.val": named["val"] or _usual_validation(dataset),
    }
    chosen = dataset.select_all({key: name for key, name in names.items() if name})
    train, val = chosen["data.train"], chosen.get("data.val")
    if val is not None:
        train, val = _kept_apart(train, val, bool(named["train"]), bool(named["val"]))
    if not len(train):
        raise UserError(f"The split {train.name} has no pictures to train on; set data.train.")
    if val is not None and len(val):
        return train, val
    return _hold_out(train, config.holdout)


def evaluation_split(
    dataset: Dataset, split: str | None, config: DataConfig, held_out: float | None = None
) -> Annotations:
    """What `evaluate` scores.

    `held_out` is the share of this same data that the model's training held out, if any.
    """
    chosen = None
    if held_out and (split in (None, HELD_OUT) or (split == "val" and not dataset.has("val"))):
        _, chosen = training_splits(dataset, structs.replace(config, holdout=held_out))
    if chosen is None:
        name = split or config.val or _usual_validation(dataset) or _lone_split(dataset)
        chosen = dataset.select(name, "split" if split else "data.val")
    if not len(chosen):
        raise UserError(f"The split {chosen.name} has no pictures to score.")
    if dataset.layout.format == "YOLO":
        unsized = (chosen.sizes == UNIT_FRAME).all(1) & (np.diff(chosen.offsets) > 0)
        message = "is missing or unreadable, and YOLO labels need its size to become pixels."
        raise_errors(error(chosen.files[image], message) for image in np.flatnonzero(unsized))
    return chosen


def _lone_split(dataset: Dataset) -> str:
    names = dataset.split_names
    if len(names) > 1:
        raise UserError(f"The data has no val split; set split to one of {listed(names, 20)}.")
    return names[0]


def _usual_training(dataset: Dataset, val_name: str | None) -> str:
    names = dataset.split_names
    if len(names) == 1:
        return names[0]
    for kind in ("train", "trainval", None):
        found = [name for name in names if split_kind(name) == kind and name != val_name]
        found = [name for name in found if name == kind] or found
        if len(found) > 1:
            remedy = "set data.train to one, or join them with +"
            raise UserError(f"{listed(found, 20, ' or ')} may be the training split; {remedy}.")
        if found:
            return found[0]
    besides = f" besides data.val={val_name}" if val_name else ""
    remedy = f"set data.train to one of {listed(names, 20)}"
    raise UserError(f"The data has no train split{besides}; {remedy}.")


def _usual_validation(dataset: Dataset) -> str | None:
    found = [name for name in dataset.split_names if split_kind(name) == "val"]
    if len(found) > 1 and "val" not in found:
        raise UserError(f"{listed(found, 20, ' or ')} may be the validation split; set data.val.")
    return "val" if "val" in found else next(iter(found), None)


def _kept_apart(
    train: Annotations, val: Annotations, train_named: bool, val_named: bool
) -> tuple[Annotations, Annotations]:
    """Shared pictures leave the split that was not asked for by name."""
    shared = set(train.files) & set(val.files)
    if not shared:
        return train, val
    both = f"{counted(len(shared), 'picture')} of {val.name} also in {train.name}"
    rest = without(train, shared)
    if not train_named and len(rest):
        log.warning("Left out of training: %s.", both)
        return rest, val
    if train_named and val_named:
        log.warning("Validation scores will be too high: %s.", both)
        return train, val
    if train.name != val.name:
        log.warning("Left out of validation: %s.", both)
    return train, without(val, shared)


def _hold_out(train: Annotations, share: float) -> tuple[Annotations, Annotations | None]:
    """Each picture's side depends on its name alone, so adding pictures moves none."""
    if not share or len(set(train.files)) < 2:
        log.info("There is no validation split, and nothing is held out.")
        return train, None
    draws = np.array([_draw(file) for file in train.files])
    held = draws < share
    held[draws.argmin()], held[draws.argsort(kind="stable")[-1]] = True, False  # for tiny sets
    share_of = f"{held.sum():,} of the {len(train):,} pictures of {train.name}"
    log.info("There is no validation split, so %s are held out, by file name.", share_of)
    val = replace(subset(train, np.flatnonzero(held)), name=HELD_OUT)
    return subset(train, np.flatnonzero(~held)), val


def _draw(file: str) -> float:
    """Uniform in [0, 1). Roboflow's augmented copies, `name.rf.<hash>`, stay together."""
    name = fold(stem(file)).partition(".rf.")[0]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:6]) / 2**48
