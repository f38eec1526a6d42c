"""Which picture a VOC or YOLO label file belongs to, whatever the folders are called."""

import os
from collections.abc import Iterable, Sequence
from functools import lru_cache

from frcnn.data.problems import BadFile
from frcnn.data.split_names import folder_kind, split_kind
from frcnn.data.tree import LABEL_FOLDERS, PICTURE_FOLDERS, by_folder, fold, grouped, stem


@lru_cache(maxsize=4096)
def _place(folder: str) -> str:
    """`images/a` and `labels/a` are one place."""
    parts = fold(folder).split(os.sep)
    return "/".join(part for part in parts if part not in PICTURE_FOLDERS | LABEL_FOLDERS)


def _key(file: str, name: str | None = None) -> str:
    return f"{_place(os.path.dirname(file))}/{fold(name or stem(file))}"


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))


def closeness(label_folder: str, picture_folder: str) -> tuple[int, bool]:
    """Higher for folders whose paths start and end alike, then for the usual names."""
    ours, theirs = (
        [split_kind(part) or part for part in fold(folder).split(os.sep)]
        for folder in (label_folder, picture_folder)
    )
    start = shared_start(ours, theirs)
    end = shared_start(ours[start:][::-1], theirs[start:][::-1])
    return start + end, not PICTURE_FOLDERS.isdisjoint(theirs[start:])


def _nearness(label_folder: str, picture_folder: str) -> tuple[int, ...]:
    """Ranks the folders of one place."""
    same_depth = label_folder.count(os.sep) == picture_folder.count(os.sep)
    return label_folder == picture_folder, same_depth, *closeness(label_folder, picture_folder)


def only_best(ranks: dict[str, tuple[int, ...]], label_file: str) -> str:
    """The picture folder that ranks highest. A tie is never settled by a guess."""
    top = max(ranks.values())
    best, *others = (folder for folder, rank in ranks.items() if rank == top)
    if others:
        raise BadFile(
            label_file,
            f"may describe the pictures in {best} or those in {others[0]}; "
            "call the right folder `images`, or move the other away.",
        )
    return best


class Pairing:
    """Pictures lie beside their labels or in the twin folder, or else in the closest one."""

    def __init__(self, labels: Iterable[str], pictures: Sequence[str], base: str) -> None:
        self._base = base
        self._by_key = grouped((_key(picture), picture) for picture in pictures)
        self._twinned = {k.rpartition("/")[0] for k in map(_key, labels) if k in self._by_key}
        self._loose = grouped(
            (fold(stem(picture)), picture)
            for picture in pictures
            if _place(os.path.dirname(picture)) not in self._twinned
        )
        self._folders = {_place(folder): folder for folder in by_folder(pictures)}
        self._chosen: dict[str, str] = {}  # label folder -> picture folder

    def pictures_of(self, label: str, name: str | None = None) -> list[str]:
        """The pictures with the stem `name`, by default the label file's own."""
        name = name or stem(label)
        folder = os.path.dirname(label)
        found = self._by_key.get(_key(label, name), [])
        if not found and _place(folder) not in self._twinned:
            found = self._by_key.get(_key(self._chosen.get(folder, "") + os.sep, name), [])
            found = found or self._closest(label, name)
        if len(found) > 1:
            ranks = {file: _nearness(folder, os.path.dirname(file)) for file in found}
            found = [file for file in found if ranks[file] == max(ranks.values())]
        return [file for file in found if stem(file) == name] or found

    def expected_picture(self, label: str) -> str:
        """Where a missing picture would be."""
        folder = os.path.dirname(label)
        folder = self._chosen.get(folder) or self._folders.get(_place(folder), folder)
        return os.path.join(folder, f"{stem(label)}.jpg")

    def _closest(self, label: str, name: str) -> list[str]:
        folder = os.path.dirname(label)
        kind = folder_kind(folder, self._base)
        folders = by_folder(self._loose.get(fold(name), []))
        ranks: dict[str, tuple[int, ...]] = {
            other: closeness(folder, other)
            for other in folders
            if kind is None or folder_kind(other, self._base) in (kind, None)
        }
        if not ranks:
            return []
        self._chosen[folder] = only_best(ranks, label)
        return folders[self._chosen[folder]]
