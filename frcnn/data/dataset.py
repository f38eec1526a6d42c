"""A VOC, COCO or YOLO data set, found without settings."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np

from frcnn.annotations import Annotations, UserId
from frcnn.data.box_checks import box_errors, normalised_errors
from frcnn.data.coco import find_coco
from frcnn.data.limits import MAX_CLASSES
from frcnn.data.problems import BadFile, Problem, listed, raise_errors, warning
from frcnn.data.selection import joined
from frcnn.data.sources import Layout, Reading, Source, gather
from frcnn.data.split_names import USUAL_ORDER, is_alias, split_kind, year_in
from frcnn.data.tree import Tree, fold
from frcnn.data.voc import find_voc
from frcnn.data.yolo import find_yolo
from frcnn.errors import UserError


@dataclass(frozen=True)
class Dataset:
    """All splits share `classes`. Boxes are as labelled: none is clipped or dropped."""

    tree: Tree
    layout: Layout
    readings: dict[Source, Reading]
    classes: tuple[str, ...]
    class_ids: tuple[UserId, ...]  # the first split's; each split has its own

    @property
    def split_names(self) -> list[str]:
        """Read or not. `trainval` is left out where `train` and `val` exist."""
        names = list(dict.fromkeys(source.split for source in self.layout.sources))
        return [n for n in names if n != "trainval" or not {"train", "val"} <= set(names)]

    @cached_property
    def splits(self) -> dict[str, Annotations]:
        parts = {
            name: [r.annotations for source, r in self.readings.items() if source.split == name]
            for name in self.split_names
        }
        return {name: joined(name, found) for name, found in parts.items() if found}

    @cached_property
    def problems(self) -> list[Problem]:
        """Those that reading the labels shows. `frcnn.data.check` looks for more."""
        found = (problem for reading in self.readings.values() for problem in reading.problems)
        return list(dict.fromkeys([*self.layout.problems, *found]))

    @cached_property
    def label_files(self) -> dict[str, str]:
        """The label file of each picture."""
        return {
            file: label_file
            for reading in self.readings.values()
            for file, label_file in zip(reading.annotations.files, reading.label_files, strict=True)
        }

    def has(self, name: str) -> bool:
        return bool(_sources_named(name, self.layout.sources))

    def select(self, name: str, key: str = "split") -> Annotations:
        """The split of that name, or several joined by `+`. Errors in its labels are raised."""
        return self.select_all({key: name})[key]

    def select_all(self, names: Mapping[str, str]) -> dict[str, Annotations]:
        """The split that each key names. The errors of all of them are raised together."""
        chosen = {key: _sources_named(name, self.layout.sources) for key, name in names.items()}
        for key in (key for key, sources in chosen.items() if not sources):
            known = dict.fromkeys([*self.split_names, *(s.name for s in self.layout.sources)])
            remedy = f"It has {listed(list(known), 20)}."
            raise UserError(f"{key}={names[key]}: {self.tree.root} has no such split. {remedy}")
        readings = [self.readings[source] for sources in chosen.values() for source in sources]
        raise_errors([*self.layout.problems, *(p for r in readings for p in r.problems)])
        return {key: self._joined(names[key], sources) for key, sources in chosen.items()}

    def _joined(self, name: str, sources: list[Source]) -> Annotations:
        usual = sources[0].split
        whole = sources == [source for source in self.layout.sources if source.split == usual]
        return joined(usual if whole else name, [self.readings[s].annotations for s in sources])

    def labels_by_id(self, split: Annotations) -> dict[UserId, int]:
        """The label of each of the user's class ids, counting ids that share a name."""
        index = {name: label for label, name in enumerate(self.classes)}
        own = (r for r in self.readings.values() if r.annotations.class_ids == split.class_ids)
        merged = {id_: index[name] for r in own for id_, name in r.category_names.items()}
        return merged | {id_: label for label, id_ in enumerate(split.class_ids)}


def load_dataset(root: str | Path, *, splits: Collection[str] | None = None) -> Dataset:
    """Read the labels under `root`, a folder, a COCO JSON file or a YOLO YAML file.

    If all of `splits` exist, others that are slow to read may be skipped. Faults in the labels are
    gathered in `problems`; only a missing or ambiguous layout raises.
    """
    path = os.path.abspath(os.path.expanduser(root))
    if not os.path.exists(path):
        raise BadFile(root, "does not exist; set data.root to a VOC, COCO or YOLO folder.")
    tree = Tree(path)
    layout = _find_layout(tree)
    named = [_sources_named(name, layout.sources) for name in splits or ()]
    wanted = {source for found in named for source in found} if all(named) else set()
    skipped = {s for s in layout.sources if s.skippable and s not in wanted} if wanted else set()
    readings = {source: _read(source, layout) for source in layout.sources if source not in skipped}

    ids: dict[str, UserId] = {}
    for reading in readings.values():
        own = zip(reading.annotations.classes, reading.annotations.class_ids, strict=True)
        ids |= {name: id_ for name, id_ in own if name not in ids}
    if len(ids) > MAX_CLASSES:
        raise BadFile(root, f"is over the limit of {MAX_CLASSES:,} classes.")
    if layout.format != "COCO":  # one numbering serves all splits
        ids = dict(sorted(ids.items(), key=lambda item: item[1]))
    for reading in readings.values():
        reading.annotations = _with_classes(reading, ids)
    class_ids = next(iter(readings.values())).annotations.class_ids
    return Dataset(tree, layout, readings, tuple(ids), class_ids)


def _find_layout(tree: Tree) -> Layout:
    layouts = [layout for layout in (find_coco(tree), find_voc(tree)) if layout]
    layouts += filter(None, [find_yolo(tree, trust_index=not layouts)])
    if not layouts:
        raise BadFile(
            tree.root,
            "holds no labels. data.root takes a folder with VOC XML, COCO JSON or YOLO text "
            "files, a COCO JSON file or a YOLO YAML file.",
        )
    if len(layouts) > 1:
        both = " and as ".join(f"{layout.format} ({layout.evidence})" for layout in layouts)
        raise BadFile(tree.root, f"can be read as {both}; give one of those as data.root.")
    (layout,) = layouts
    if not layout.sources:
        details = " It ".join(["", *(problem.message for problem in layout.problems[:3])])
        raise BadFile(layout.evidence, f"leads to no pictures and no label files.{details}")
    order = {kind: place for place, kind in enumerate(USUAL_ORDER)}
    layout.sources.sort(key=lambda source: order.get(split_kind(source.split) or "", len(order)))
    return layout


def _read(source: Source, layout: Layout) -> Reading:
    try:
        reading = source.read()
    except BadFile as bad:
        return replace(gather([], {}), problems=[bad.problem])
    split = reading.annotations
    label_files = dict(zip(split.files, reading.label_files, strict=True))
    reading.problems += box_errors(split, label_files)
    if layout.format != "YOLO":
        reading.problems += normalised_errors(split, label_files)
    if not len(split) and not reading.problems:
        reading.problems.append(warning(layout.evidence, f"the split {source.name} is empty."))
    return reading


def _with_classes(reading: Reading, ids: dict[str, UserId]) -> Annotations:
    """Splits are joined by class name. A split keeps its own ids, and borrows those it lacks."""
    split = reading.annotations
    own = dict(zip(split.classes, split.class_ids, strict=True))
    taken = set(reading.category_names)
    reserved = taken | set(ids.values())
    spare = (id_ for id_ in count(1) if id_ not in reserved)
    for name, id_ in ids.items():
        if name not in own:
            own[name] = next(spare) if id_ in taken else id_
            taken.add(own[name])
    index = {name: label for label, name in enumerate(ids)}
    labels = np.array([index[name] for name in split.classes], np.int64)[split.labels]
    return replace(
        split, classes=tuple(ids), class_ids=tuple(map(own.__getitem__, ids)), labels=labels
    )


def _sources_named(name: str, sources: Sequence[Source]) -> list[Source]:
    """Empty unless every name between the `+` signs exists."""
    parts = [_spelled(fold(part).strip(), sources) for part in name.split("+")]
    return list(dict.fromkeys(s for part in parts for s in part)) if all(parts) else []


def _spelled(name: str, sources: Sequence[Source]) -> list[Source]:
    found = [source for source in sources if name in (fold(source.name), fold(source.split))]
    if not found and is_alias(name):
        years = (year_in(name), None)
        same_kind = (source for source in sources if source.split == split_kind(name))
        found = [s for s in same_kind if years[0] is None or year_in(s.name) in years]
    if "trainval" in name:  # a year that has no such list still has its two halves
        halves = "+".join(name.replace("trainval", half) for half in ("train", "val"))
        covered = {year_in(source.name) for source in found}
        found += [s for s in _sources_named(halves, sources) if year_in(s.name) not in covered]
    return found
