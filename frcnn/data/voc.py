"""Pascal VOC: one XML file a picture, with or without lists of splits."""

import os
import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from frcnn.data.limits import MAX_XML_DEPTH
from frcnn.data.pairing import Pairing
from frcnn.data.problems import BadFile, Problem, error, warning
from frcnn.data.sources import (
    NO_LABEL_FILE,
    Box,
    Layout,
    Picture,
    Reading,
    Source,
    gather,
    split_by_folder,
)
from frcnn.data.split_names import is_alias, split_kind, usual_names, year_in
from frcnn.data.text import flag, number, peek, read_bytes, read_entries
from frcnn.data.tree import (
    Tree,
    by_folder,
    fold,
    grouped,
    stem,
    with_suffix,
    without_picture_suffix,
)

_ROOT_TAG = re.compile(rb"<(\w+:)?annotation[\s>/]", re.IGNORECASE)
_PRESENCE_FLAG = re.compile(r"\s+(-1|0|1)$")  # ends each line of a per-class list
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def find_voc(tree: Tree) -> Layout | None:
    folders = by_folder(with_suffix(tree.files, ".xml"))
    labels = [
        file
        for files in folders.values()
        if any(_ROOT_TAG.search(peek(file, 2048)) for file in files[:20])
        for file in files
    ]
    if not labels:
        return None
    reader = _Reader(tree, labels)
    lists = _split_lists(tree)
    sources, problems = reader.from_lists(lists) if lists else reader.from_folders()
    return Layout("VOC", os.path.dirname(labels[0]), sources, problems)


def _split_lists(tree: Tree) -> dict[str, dict[str, list[str]]]:
    """For each folder that has lists (one a year in VOCdevkit), the list files of each split."""
    homes: dict[str, list[str]] = {}
    for folder, files in by_folder(with_suffix(tree.surroundings, ".txt")).items():
        path = Path(folder)
        if (fold(path.parent.name), fold(path.name)) == ("imagesets", "main"):
            homes[str(path.parent.parent)] = files
        elif fold(path.name) in ("imagesets", "splits"):
            homes.setdefault(str(path.parent), files)
        elif folder == tree.base:
            if usual := [file for file in files if is_alias(stem(file))]:
                homes.setdefault(folder, usual)
    return {home: _lists_by_split(files) for home, files in homes.items()}


def _lists_by_split(files: list[str]) -> dict[str, list[str]]:
    """Per-class lists, such as `cat_train.txt`, count only where the split has no plain one."""
    names = {fold(stem(file)) for file in files}
    plain, per_class = [], []
    for file in files:
        name = fold(stem(file))
        prefix, _, split = name.rpartition("_")
        lines = re.split(r"\s*\n\s*", peek(file, 1024).decode().strip())
        whole = filter(None, lines[:-1] or lines)  # the last line may be cut short
        flagged = all(map(_PRESENCE_FLAG.search, whole))
        if is_alias(name) or not flagged:
            plain.append((name, file))
        elif prefix and split not in names and is_alias(split):
            per_class.append((split, file))
    return grouped(per_class) | grouped(plain)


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
            labels = _by_ending([file for file in self.labels if file.startswith(home + os.sep)])
            prefix = year_in(os.path.basename(home))
            prefix = prefix or (os.path.basename(home) if len(homes) > 1 else None)
            for (name, files), split in zip(lists.items(), usual_names(lists), strict=True):
                found, absent, faults = _look_up(files, labels)
                used.update(found)
                if not (found or absent or faults):
                    problems.append(warning(files[0], "lists no pictures."))
                elif labels:
                    read = partial(self._read, found, absent, faults, home)
                    sources.append(Source(f"{prefix}_{name}" if prefix else name, split, read))
        if not sources:
            sources, more = self.from_folders()
            return sources, problems + more
        unlisted = (file for file in self.labels if file not in used)
        return sources, problems + [warning(file, "is in no split list.") for file in unlisted]

    def _read(
        self,
        labels: list[str],
        absent: Sequence[tuple[str, str]] = (),
        faults: Sequence[Problem] = (),
        home: str = "",
    ) -> Reading:
        pictures = [self.picture(label) for label in labels]
        if absent:
            known = _by_ending([f for f in self.tree.pictures if f.startswith(home + os.sep)])
            pictures += [_unlabelled(name, list_file, known, home) for name, list_file in absent]
        names = sorted({name for picture in pictures for name in picture.names})
        reading = gather(pictures, {name: name for name in names})
        reading.problems += faults
        return reading

    def _read_picture(self, label_file: str) -> Picture:
        picture = Picture(os.path.splitext(label_file)[0] + ".jpg", label_file)
        stated = ""
        try:
            root = _parse(label_file)
            stated = (root.findtext("filename") or "").strip().replace("\\", "/").split("/")[-1]
            _fill(picture, root)
        except BadFile as bad:
            picture.problems.append(bad.problem)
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
        picture.file = found[0] if found else picture.file
        return picture


def _by_ending(files: list[str]) -> dict[str, list[str]]:
    """`a/b/c.xml` is found as `c`, `b/c` and `a/b/c`."""
    paths = ((fold(f"{os.path.dirname(f)}/{stem(f)}").replace(os.sep, "/"), f) for f in files)
    return grouped(
        (path.split("/", n)[-1], file)
        for path, file in paths
        for n in range(1, path.count("/") + 1)
    )


def _find(entry: str, files: dict[str, list[str]]) -> list[str]:
    """The files that a line of a list names, as `a`, `a.jpg` or `JPEGImages/a.jpg`."""
    name = without_picture_suffix(entry.strip('"').removesuffix(".xml"))
    endings = (fold(name).split("/", n)[-1] for n in range(name.count("/") + 1))
    found = next((files[ending] for ending in endings if ending in files), [])
    found = [file for file in found if stem(file) == name.rpartition("/")[2]] or found
    top = min((file.count(os.sep) for file in found), default=0)
    return [file for file in found if file.count(os.sep) == top]


def _look_up(
    list_files: list[str], labels: dict[str, list[str]]
) -> tuple[list[str], list[tuple[str, str]], list[Problem]]:
    """The XML files that the lists name, the (name, list) pairs that have none, and errors."""
    found, absent, faults = {}, {}, []
    for list_file in list_files:
        try:
            entries = read_entries(list_file)
        except BadFile as bad:
            faults.append(bad.problem)
            continue
        kind = split_kind(stem(list_file))
        for entry in entries:
            name = entry if _find(entry, labels) else _PRESENCE_FLAG.sub("", entry)
            files = _find(name, labels)
            files = [file for file in files if split_kind(Path(file).parent.name) == kind] or files
            if len(files) > 1:
                message = f"{name} may be {files[0]} or {files[1]}; give its folder too."
                faults.append(error(list_file, message))
            if files:
                found[files[0]] = None
            elif not name.startswith("#"):
                absent[name] = list_file
    return list(found), list(absent.items()), faults


def _unlabelled(name: str, list_file: str, pictures: dict[str, list[str]], home: str) -> Picture:
    if files := _find(name, pictures):
        return Picture(files[0], list_file, problems=[warning(files[0], NO_LABEL_FILE)])
    file = os.path.join(home, without_picture_suffix(name) + ".jpg")
    problem = error(list_file, f"lists {name}, which has neither a picture nor a label file.")
    return Picture(file, list_file, problems=[problem])


def _parse(path: str) -> Element:
    """The document, with its tags in lower case and without namespaces."""
    data = read_bytes(path)
    if b"<!ENTITY" in data.replace(b"\0", b""):
        raise BadFile(path, "declares XML entities, which are never expanded; remove them.")
    try:
        root = ElementTree.fromstring(data.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as fault:
        raise BadFile(path, f"is not valid XML ({fault}); fix it, and save as UTF-8.") from fault
    level = [root]
    for _ in range(MAX_XML_DEPTH):
        for element in level:
            element.tag = element.tag.rpartition("}")[2].lower()
        if not (level := [child for element in level for child in element]):
            break
    else:
        raise BadFile(path, f"is nested deeper than the limit of {MAX_XML_DEPTH} levels.")
    if root.tag != "annotation":
        raise BadFile(path, f"starts with <{root.tag}>, where VOC has <annotation>.")
    return root


def _fill(picture: Picture, root: Element) -> None:
    try:
        height, width = (int(number(root.findtext(f"size/{s}") or "")) for s in ("height", "width"))
        picture.size = (height, width) if 0 < height < 2**31 and 0 < width < 2**31 else (0, 0)
    except (ValueError, OverflowError):
        pass  # the size is optional: the picture's header has it
    for place, element in enumerate(root.iter("object"), 1):
        try:
            name = (element.findtext("name") or "").strip()
            if not name:
                raise ValueError("it has no <name>")
            picture.add(name, _box(element), flag(element.findtext("difficult") or ""))
        except ValueError as fault:
            picture.problems.append(error(picture.label_file, f"object {place}: {fault}."))


def _box(element: Element) -> Box:
    boxes = element.findall("bndbox")  # direct children only: a <part> has its own
    if len(boxes) != 1:
        raise ValueError(f"it needs one <bndbox>, and has {len(boxes)}")
    texts = [boxes[0].findtext(corner) or "" for corner in _CORNERS]
    if not all(texts):
        raise ValueError(f"its <bndbox> has no <{_CORNERS[texts.index('')]}>")
    left, top, right, bottom = map(number, texts)
    if left >= right + 1 or top >= bottom + 1:
        return left, top, right, bottom  # as it is, so that it is reported as inverted
    return _zero_based(left), _zero_based(top), right, bottom


def _zero_based(start: float) -> float:
    """VOC counts pixels from 1 and includes both ends. Some tools write 0 all the same."""
    return 0.0 if 0 <= start < 1 else start - 1
