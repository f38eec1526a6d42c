"""The full check of a data set, and the quick one that precedes training and scoring."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from frcnn.annotations import Annotations
from frcnn.config.run import DataConfig
from frcnn.data.box_checks import box_warnings
from frcnn.data.class_checks import class_warnings
from frcnn.data.dataset import Dataset
from frcnn.data.images import Inspection
from frcnn.data.picture_checks import Inspections, Progress, inspect_all, with_true_sizes
from frcnn.data.problems import (
    Problem,
    bulleted,
    counted,
    error,
    left_out,
    left_out_together,
    raise_errors,
    warning,
)
from frcnn.data.selection import without
from frcnn.data.shared_pictures import repeated_pictures
from frcnn.data.splits import HELD_OUT, training_splits
from frcnn.data.tree import by_folder
from frcnn.errors import UserError

log = logging.getLogger(__name__)
_UNLISTED = "in no split, with no labels"


@dataclass(frozen=True)
class Checked:
    splits: list[Annotations]  # with true sizes
    problems: list[Problem]  # errors first
    readable: frozenset[str] = frozenset()


def check_dataset(
    dataset: Dataset, config: DataConfig | None = None, advance: Progress | None = None
) -> Checked:
    """Every problem there is. Decodes every picture, telling `advance` how many are done."""
    splits = list(dataset.splits.values())
    inspections = inspect_all(dataset.label_files, thorough=True, advance=advance)
    splits, problems = _examine(dataset, splits, inspections)
    unreadable = [
        error(file, f"{seen.message} Its labels: {dataset.label_files[file]}")
        if dataset.label_files[file] != file
        else seen
        for file, seen in inspections.items()
        if isinstance(seen, Problem)
    ]
    if unreadable and not any(map(os.path.lexists, inspections)):
        message = "has none of its pictures, so only the labels were checked. Training needs them."
        unreadable = [warning(dataset.tree.root, message)]
    problems = [*dataset.problems, *unreadable, *problems, *_unlisted_pictures(dataset)]
    if not any(problem.severity == "error" for problem in problems):
        problems += _split_problems(dataset, config or DataConfig())
    return Checked(
        splits,
        sorted(dict.fromkeys(problems), key=lambda problem: problem.severity),
        frozenset(file for file, seen in inspections.items() if isinstance(seen, Inspection)),
    )


def require_usable(
    dataset: Dataset, *splits: Annotations, skip_unreadable: bool = False
) -> list[Annotations]:
    """The splits with true sizes. Raises their errors, and logs a summary of the warnings.

    With `skip_unreadable` the first split is for training: it loses its missing and truncated
    pictures, unless they are most of it. So does a share that was held out of training.
    """
    inspections = inspect_all((file for split in splits for file in split.files), thorough=False)
    usable = []
    errors: list[Problem] = []
    for place, split in enumerate(splits):
        bad = {f: seen for f in split.files if isinstance(seen := inspections[f], Problem)}
        may_skip = (skip_unreadable and place == 0) or split.name == HELD_OUT
        if bad and may_skip and 2 * len(bad) <= len(split):
            count, names = counted(len(bad), "unreadable picture"), bulleted([*bad.values()], 5)
            log.warning("Left out of %s: %s.%s", split.name, count, names)
        else:
            errors += bad.values()
        usable.append(without(split, set(bad)))
    if skip_unreadable and not errors and usable[0].ignore.all():
        message = f"the split {usable[0].name} has no objects to learn."
        errors.append(error(dataset.tree.root, message))
    usable, problems = _examine(dataset, usable, inspections)
    raise_errors([*errors, *problems])
    noted = dict.fromkeys([*problems, *dataset.problems])
    if warnings := [problem for problem in noted if problem.severity == "warning"]:
        count = counted(len(warnings), "warning")
        log.warning("The data has %s; `frcnn check` lists all.%s", count, bulleted(warnings, 5))
    return usable


def _examine(
    dataset: Dataset, splits: Sequence[Annotations], inspections: Inspections
) -> tuple[list[Annotations], list[Problem]]:
    thumbnails = {
        file: seen.thumbnail
        for file, seen in inspections.items()
        if isinstance(seen, Inspection) and seen.thumbnail is not None
    }
    problems = [*repeated_pictures(splits, thumbnails), *class_warnings(dataset, splits)]
    sized = []
    for split in splits:
        split, size_problems = with_true_sizes(split, inspections, dataset.label_files)
        problems += [*size_problems, *box_warnings(split, dataset.label_files)]
        sized.append(split)
    return sized, problems


def _split_problems(dataset: Dataset, config: DataConfig) -> Iterator[Problem]:
    """What training would say about its choice of splits."""
    try:
        training_splits(dataset, config)
    except UserError as refusal:
        report = error if config.train or config.val else warning
        yield report(dataset.tree.root, str(refusal))


def _unlisted_pictures(dataset: Dataset) -> Iterator[Problem]:
    used = dataset.label_files
    folders = {os.path.dirname(file) for file in used}
    unused = by_folder(file for file in dataset.tree.pictures if file not in used)
    for folder, files in unused.items():
        if folder in folders:
            yield from left_out(folder, files, _UNLISTED)
        elif dataset.tree.base == dataset.tree.root:  # else it is only a neighbour
            yield left_out_together(folder, files, _UNLISTED)
