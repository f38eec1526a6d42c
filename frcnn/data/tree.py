"""The files under data.root, listed once."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from frcnn.data.images import PICTURE_SUFFIXES
from frcnn.data.limits import MAX_FILES
from frcnn.data.problems import BadFile

PICTURE_FOLDERS = frozenset({"images", "image", "imgs", "img", "jpegimages", "pngimages"})
LABEL_FOLDERS = frozenset({"annotations", "annotation", "labels", "label", "xml", "xmls"})
_STRAY = ("__MACOSX", "__pycache__", "@eaDir")
_MASK_FOLDERS = ("segmentationclass", "segmentationobject", "panoptic_", "stuff_")
_DEPTH_BESIDE_A_FILE = 4  # the folder of a lone label file may be a whole home directory


def fold(name: str) -> str:
    """A name whatever its letter case, and however its accents and spaces are encoded."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFKC", name).casefold()


def stem(path: str) -> str:
    """`a/b.jpg`, `a/b.xml` and `a/b.jpg.xml` all give `b`."""
    name = os.path.basename(path)
    return without_picture_suffix(name.rpartition(".")[0] or name)


def without_picture_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(PICTURE_SUFFIXES) else name


def with_suffix(files: Iterable[str], *suffixes: str) -> list[str]:
    return [file for file in files if file[-8:].lower().endswith(suffixes)]


def grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def by_folder(files: Iterable[str]) -> dict[str, list[str]]:
    return grouped((file.rpartition(os.sep)[0], file) for file in files)


def walk(top: str, depth: int = 64) -> list[str]:
    """Sorted paths of the files under `top`, hidden ones aside. Links are followed, not loops."""
    files: list[str] = []
    pending: list[tuple[str, tuple[str, ...]]] = [(top, ())] if os.path.isdir(top) else []
    while pending:
        folder, ancestors = pending.pop()
        real = os.path.realpath(folder)
        if len(ancestors) >= depth or any(Path(seen).is_relative_to(real) for seen in ancestors):
            continue
        for entry in _entries(folder):
            if entry.is_file():
                files.append(entry.path)
            elif entry.is_dir():
                pending.append((entry.path, (*ancestors, real)))
            elif entry.is_symlink():  # broken, so it is reported when it is read
                files.append(entry.path)
        if len(files) > MAX_FILES:
            raise BadFile(top, f"holds over {MAX_FILES:,} files; name the data set's own folder.")
    return sorted(files)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [e for e in entries if not e.name.startswith(".") and e.name not in _STRAY]
    except OSError:  # such as lost+found; files that the labels name are reported as missing
        return []


class Tree:
    """Labels are looked for at `root`, and their pictures under `base`."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.is_file = os.path.isfile(root)
        self.folder = os.path.dirname(root) if self.is_file else root
        self.files = [root] if self.is_file else walk(root)
        self.base = self.folder
        if not with_suffix(self.files, *PICTURE_SUFFIXES):
            for folder in (Path(self.folder), Path(self.folder).parent):
                if fold(folder.name) in LABEL_FOLDERS:
                    self.base = str(folder.parent)

    @cached_property
    def surroundings(self) -> list[str]:
        """The files under `base`."""
        return self.files if self.base == self.root else walk(self.base, _DEPTH_BESIDE_A_FILE)

    @cached_property
    def pictures(self) -> list[str]:
        folders = by_folder(with_suffix(self.surroundings, *PICTURE_SUFFIXES))
        return [
            file
            for folder, files in folders.items()
            if not fold(os.path.basename(folder)).startswith(_MASK_FOLDERS)
            for file in files
        ]

    @cached_property
    def pictures_by_name(self) -> dict[str, list[str]]:
        return grouped((fold(file.rpartition(os.sep)[2]), file) for file in self.pictures)
