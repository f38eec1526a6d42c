"""What the readers of the three formats hand over."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from frcnn.annotations import Annotations, UserId
from frcnn.data.problems import Problem
from frcnn.data.split_names import folder_kind, own_kind
from frcnn.data.tree import Tree, stem

Box = tuple[float, float, float, float]
NO_LABEL_FILE = "has no label file, so it counts as having no objects."


@dataclass
class Reading:
    """One split as its own files describe it, with its own classes."""

    annotations: Annotations
    label_files: Sequence[str]  # [N] where each picture's boxes are written
    problems: list[Problem]
    category_names: dict[UserId, str]  # every class id; several may share a name


@dataclass(frozen=True)
class Source:
    """A split that has been found, but not yet read."""

    name: str  # as it is spelled on disk: `val2017`, `2007_test`
    split: str  # the split that it is, or is part of: `val`, `test`
    read: Callable[[], Reading]  # may raise BadFile
    skippable: bool = False  # else it is read even when unwanted, for the classes it may add


@dataclass(frozen=True)
class Layout:
    format: str
    evidence: str  # the file or folder to give as data.root to choose this layout
    sources: list[Source]
    problems: list[Problem] = field(default_factory=list)  # that belong to no split


@dataclass
class Picture:
    """A picture that has a label file of its own, as in VOC and YOLO."""

    file: str
    label_file: str
    size: tuple[int, int] = (0, 0)  # unknown
    boxes: list[Box] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    difficult: list[bool] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def add(self, name: str, box: Box, difficult: bool = False) -> None:
        self.names.append(name)
        self.boxes.append(box)
        self.difficult.append(difficult)


def gather(pictures: Sequence[Picture], category_names: dict[UserId, str]) -> Reading:
    first_ids = {name: id_ for id_, name in reversed(category_names.items())}
    index = {name: label for label, name in enumerate(dict.fromkeys(category_names.values()))}
    boxes = np.array([box for p in pictures for box in p.boxes], np.float64).reshape(-1, 4)
    files = tuple(picture.file for picture in pictures)
    annotations = Annotations(
        name="",
        classes=tuple(index),
        class_ids=tuple(first_ids[name] for name in index),
        image_ids=image_ids_from(files),
        files=files,
        sizes=np.array([picture.size for picture in pictures], np.int64).reshape(-1, 2),
        offsets=np.cumsum([0, *(len(picture.boxes) for picture in pictures)]),
        boxes=boxes,
        labels=np.array([index[name] for p in pictures for name in p.names], np.int64),
        areas=box_areas(boxes),
        crowd=np.zeros(len(boxes), bool),
        difficult=np.array([hard for p in pictures for hard in p.difficult], bool),
    )
    problems = [problem for picture in pictures for problem in picture.problems]
    return Reading(annotations, [p.label_file for p in pictures], problems, category_names)


def box_areas(boxes: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):  # such boxes are reported later
        return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def image_ids_from(files: Sequence[str]) -> tuple[str, ...]:
    """File stems, or where those repeat, paths below the common folder."""
    stems = tuple(map(stem, files))
    if len(set(stems)) == len(stems):
        return stems
    start = len(os.path.commonpath([os.path.dirname(file) for file in files])) + 1
    return tuple(file[start:].replace(os.sep, "/") for file in files)


def split_by_folder(tree: Tree, paths: Sequence[Sequence[str]]) -> list[str]:
    """The split of each picture, from the folders in its own and its label file's path."""
    kinds = [
        next(filter(None, (folder_kind(os.path.dirname(p), tree.base) for p in pair)), None)
        for pair in paths
    ]
    lone = own_kind(tree.folder) if not any(kinds) else None
    rest = "other" if "train" in kinds else lone or "train"
    return [kind or rest for kind in kinds]
