"""Pascal VOC: one XML file a picture, with or without lists of splits."""

import os
from collections.abc import Sequence
from functools import cache, partial

from frcnn.data.pairing import Pairing
from frcnn.data.problems import Problem, error, left_out, warning
from frcnn.data.sources import (
    NO_LABEL_FILE,
    Layout,
    Picture,
    Reading,
    Source,
    gather,
    split_by_folder,
)
from frcnn.data.split_names import usual_names, year_in
from frcnn.data.tree import (
    Tree,
    by_folder,
    fold,
    grouped,
    stem,
    with_suffix,
    without_picture_suffix,
)
from frcnn.data.voc_file import is_voc, read_voc_file
from frcnn.data.voc_lists import by_ending, find_entry, find_lists, look_up


def find_voc(tree: Tree) -> Layout | None:
    folders = by_folder(with_suffix(tree.files, ".xml")).values()
    labels = [file for files in folders if any(map(is_voc, files[:100])) for file in files]
    if not labels:
        return None
    reader = _Reader(tree, labels)
    lists = find_lists(tree)
    sources, problems = reader.from_lists(lists) if lists else reader.from_folders()
    return Layout("VOC", os.path.dirname(labels[0]), sources, problems)


class _Reader:
    def __init__(self, tree: Tree, labels: list[str]) -> None:
        self.tree, self.labels = tree, labels
        self.pairing = Pairing(labels, tree.pictures, tree.base)
        self.picture = cache(self._read_picture)  # trainval repeats train and val

    def from_folders(self) -> tuple[list[Source], list[Problem]]:
        pictures, problems = [], []
        for picture in map(self.picture, self.labels):
            if not self.tree.pictures or os.path.lexists(picture.file):
                pictures.append(picture)
            else:
                problems.append(warning(picture.label_file, "has no picture, so it is left out."))
                problems += picture.problems
        if not pictures:  # the pictures that are here belong to something else
            pictures, problems = list(map(self.picture, self.labels)), []
        splits = split_by_folder(self.tree, [(p.label_file, p.file) for p in pictures])
        groups = grouped(zip(splits, (picture.label_file for picture in pictures), strict=True))
        return [Source(s, s, partial(self._read, files)) for s, files in groups.items()], problems

    def from_lists(
        self, homes: dict[str, dict[str, list[str]]]
    ) -> tuple[list[Source], list[Problem]]:
        sources, problems, used = [], [], set()
        for home, lists in homes.items():
            labels = by_ending(_under(home, self.labels) if len(homes) > 1 else self.labels)
            prefix = year_in(os.path.basename(home))
            prefix = prefix or (os.path.basename(home) if len(homes) > 1 else None)
            for (name, files), split in zip(lists.items(), usual_names(lists), strict=True):
                found, absent, faults = look_up(files, labels)
                used.update(found)
                if not (found or absent or faults):
                    problems.append(warning(files[0], "lists no pictures."))
                elif labels:
                    read = partial(self._read, found, absent, faults, home)
                    sources.append(Source(f"{prefix}_{name}" if prefix else name, split, read))
        if not sources:
            sources, more = self.from_folders()
            return sources, problems + more
        lists_train = any("train" in usual_names(lists) for lists in homes.values())
        if lists_train and all(source.split in ("val", "test") for source in sources):
            # Its list is empty. Without it, a test split would be the lone one, and be trained on.
            sources.append(Source("train", "train", partial(self._read, [])))
        for folder, files in by_folder(file for file in self.labels if file not in used).items():
            problems += left_out(folder, files, "in no split list")
        return sources, problems

    def _read(
        self,
        labels: list[str],
        absent: Sequence[tuple[str, str]] = (),
        faults: Sequence[Problem] = (),
        home: str = "",
    ) -> Reading:
        pictures = [self.picture(label) for label in labels]
        if absent:
            known = by_ending(_under(home, self.tree.pictures))
            pictures += [_unlabelled(name, list_file, known, home) for name, list_file in absent]
        names = sorted({name for picture in pictures for name in picture.names})
        reading = gather(pictures, {name: name for name in names})
        reading.problems += faults
        return reading

    def _read_picture(self, label_file: str) -> Picture:
        picture = Picture("", label_file)
        stated = read_voc_file(picture)
        # The XML file's own name comes first: <filename> goes stale when files are renamed.
        found = self.pairing.pictures_of(label_file)
        if not found and stated:
            other = self.pairing.pictures_of(label_file, without_picture_suffix(stated))
            folder = os.path.dirname(label_file)
            found = [f for f in other if not os.path.exists(f"{folder}/{stem(f)}.xml")]
        found = [file for file in found if fold(os.path.basename(file)) == fold(stated)] or found
        if len(found) > 1:
            message = f"may describe {found[0]} or {found[1]}; name one of them in <filename>."
            picture.problems.append(error(label_file, message))
        picture.file = found[0] if found else self.pairing.expected_picture(label_file)
        return picture


def _under(home: str, files: list[str]) -> list[str]:
    return [file for file in files if file.startswith(home + os.sep)]


def _unlabelled(name: str, list_file: str, pictures: dict[str, list[str]], home: str) -> Picture:
    if files := find_entry(name, pictures):
        return Picture(files[0], list_file, problems=[warning(files[0], NO_LABEL_FILE)])
    file = os.path.join(home, without_picture_suffix(name) + ".jpg")
    problem = error(list_file, f"lists {name}, which has neither a picture nor a label file.")
    return Picture(file, list_file, problems=[problem])
