"""YOLO: one text file a picture, whose rows are `class x y width height` as shares of it."""

import os
import re
from functools import partial
from pathlib import Path

from frcnn.annotations import UserId
from frcnn.data.images import PICTURE_SUFFIXES, image_size
from frcnn.data.limits import MAX_CLASSES
from frcnn.data.pairing import Pairing
from frcnn.data.problems import BadFile, Problem, error, listed, warning
from frcnn.data.sources import Box, Layout, Picture, Reading, Source, gather, split_by_folder
from frcnn.data.split_names import split_kind
from frcnn.data.text import number, peek, read_bytes, read_entries, read_lines
from frcnn.data.tree import Tree, fold, grouped, stem, walk, with_suffix
from frcnn.data.yolo_index import Index, find_index, is_name_file, names_from_files, resolve

UNIT_FRAME = (1, 1)  # the size given to a picture that cannot be opened
_ROW = re.compile(rb"^\s*\d[\d.]*([ \t,;]+[-+.\d][-+.\deE]*){4}", re.MULTILINE)
_NOT_LABELS = ("readme", "license", "licence")
_FURTHEST = 2.0  # a box may overhang its picture, but larger numbers are pixels


def find_yolo(tree: Tree) -> Layout | None:
    index = find_index(tree)
    folders = grouped((os.path.dirname(file), file) for file in _label_files(tree.files))
    label_folders = [
        f for f, files in folders.items() if any(_ROW.search(peek(x, 512)) for x in files[:200])
    ]
    if index is None and not label_folders:
        return None
    if index is None:
        names = names_from_files(tree.surroundings)
        index = Index(label_folders[0], names, _plain_lists(tree))
        home = tree.base
    else:
        home = os.path.dirname(index.path)
    problems: list[Problem] = []
    if not index.names:
        problems.append(warning(index.path, "has no class names; add them in classes.txt."))
    if index.splits:
        splits = _indexed_splits(index, home, problems)
        pictures = [file for files in splits.values() for file in files]
        labels = sorted({*_labels_near(pictures), *(f for d in label_folders for f in folders[d])})
    else:
        tree = Tree(tree.folder) if tree.is_file else tree
        splits, labels = _folder_splits(tree)
        pictures = [file for files in splits.values() for file in files]
    if not labels and not tree.is_file:
        return None
    label_of = _pair(labels, pictures, home, problems)
    kinds = [split_kind(name) for name in splits]
    sources = [
        Source(
            name,
            kind if kind and kinds.count(kind) == 1 else name,
            partial(_read, files, label_of, index),
        )
        for (name, files), kind in zip(splits.items(), kinds, strict=True)
    ]
    return Layout("YOLO", index.path, sources, problems)


def _label_files(files: list[str]) -> list[str]:
    return [
        file
        for file in with_suffix(files, ".txt")
        if not is_name_file(file) and not fold(stem(file)).startswith(_NOT_LABELS)
    ]


def _is_list(file: str) -> bool:
    first_line = peek(file, 1024).decode().lower().splitlines()[:1]
    return any(line.strip().endswith(PICTURE_SUFFIXES) for line in first_line)


def _plain_lists(tree: Tree) -> dict[str, list[str]]:
    """Darknet's train.txt and valid.txt, where there is no index to name them."""
    files = (f for f in with_suffix(tree.surroundings, ".txt") if os.path.dirname(f) == tree.base)
    return {stem(file): [file] for file in files if split_kind(stem(file)) and _is_list(file)}


def _twin(path: str, old: str, new: str) -> str:
    """The path with its last folder called `old` replaced."""
    parts = path.replace("\\", "/").split("/")
    places = [n for n, part in enumerate(parts) if fold(part) == old]
    return "/".join([*parts[: places[-1]], new, *parts[places[-1] + 1 :]]) if places else path


def _labels_near(pictures: list[str]) -> list[str]:
    folders = {os.path.dirname(picture) for picture in pictures}
    twins = {_twin(folder, "images", name) for folder in folders for name in ("labels", "Labels")}
    files = (walk(os.path.normpath(folder), 1) for folder in folders | twins)
    return [label for found in files for label in _label_files(found)]


def _imagined_pictures(labels: list[str]) -> list[str]:
    """Where the pictures would be, for a set that has only labels."""
    return [os.path.normpath(_twin(label, "labels", "images"))[:-4] + ".jpg" for label in labels]


def _folder_splits(tree: Tree) -> tuple[dict[str, list[str]], list[str]]:
    labels = [
        file for file in _label_files(tree.files) if not (split_kind(stem(file)) and _is_list(file))
    ]
    pairing = Pairing(labels, tree.pictures, tree.base)
    # A folder with no labelled picture, such as one of drawings, is no part of the set.
    folders = {os.path.dirname(p): label for label in labels for p in pairing.pictures_of(label)}
    pictures = [file for file in tree.pictures if os.path.dirname(file) in folders]
    label_of = {p: label for label in labels for p in pairing.pictures_of(label)}
    pictures = pictures or _imagined_pictures(labels)
    splits = split_by_folder(tree, [(file, label_of.get(file, file)) for file in pictures])
    return grouped(zip(splits, pictures, strict=True)), labels


def _indexed_splits(index: Index, home: str, problems: list[Problem]) -> dict[str, list[str]]:
    prefix = os.path.join(home, os.path.expanduser(index.prefix.replace("\\", "/")))
    bases = list(dict.fromkeys([os.path.normpath(prefix), home]))
    bases += filter(
        None, [resolve(index.prefix, [home, os.path.dirname(home)])] if index.prefix else []
    )
    splits = {}
    for name, places in index.splits.items():
        pictures = []
        for place in places:
            found = _pictures_at(place, bases)
            if not found:
                message = f"names {place} as its {name} split, but there are no pictures there"
                found = _respelled(place, bases)
                if found:
                    message += f"; {os.path.dirname(found[0])} is read in its place"
                lost = not found and split_kind(name) == "train"
                problems.append((error if lost else warning)(index.path, message + "."))
            pictures += found
        if pictures:
            splits[name] = list(dict.fromkeys(pictures))
    return splits


def _respelled(place: str, bases: list[str]) -> list[str]:
    """The pictures in `val/images`, where the index says `valid/images`."""
    for word in ("val", "valid", "validation"):
        parts = [word if split_kind(part) == "val" else part for part in Path(place).parts]
        if found := _pictures_at(os.path.join(*parts or [place]), bases):
            return found
    return []


def _pictures_at(place: str, bases: list[str]) -> list[str]:
    path = resolve(place, bases)
    if path and os.path.isfile(path):
        return _listed_pictures(path, [os.path.dirname(path), *bases])
    pictures = with_suffix(walk(path), *PICTURE_SUFFIXES) if path else []
    labels = None if pictures else resolve(_twin(place, "images", "labels"), bases)
    return pictures or (_imagined_pictures(_label_files(walk(labels))) if labels else [])


def _listed_pictures(list_file: str, bases: list[str]) -> list[str]:
    folders: dict[str, tuple[str, dict[str, str]]] = {}
    pictures = []
    for entry in read_entries(list_file):
        written, _, name = entry.strip('"').rpartition("/")
        if written not in folders:
            folder = _listed_folder(written, bases)
            present = with_suffix(walk(folder, 1), *PICTURE_SUFFIXES)
            spellings = (
                (fold(stem(f)) for f in present),
                (fold(os.path.basename(f)) for f in present),
                map(os.path.basename, present),
            )
            folders[written] = (
                folder,
                {k: f for keys in spellings for k, f in zip(keys, present, strict=True)},
            )
        folder, known = folders[written]
        pictures.append(known.get(name) or known.get(fold(name)) or os.path.join(folder, name))
    return pictures


def _listed_folder(written: str, bases: list[str]) -> str:
    if found := resolve(written or "images", bases):
        return found
    labels = resolve(_twin(written, "images", "labels"), bases)
    return os.path.normpath(
        _twin(labels, "labels", "images") if labels else os.path.join(bases[0], written)
    )


def _pair(
    labels: list[str], pictures: list[str], base: str, problems: list[Problem]
) -> dict[str, list[str]]:
    """The label files of each picture."""
    pairing = Pairing(labels, list(dict.fromkeys(pictures)), base)
    pairs = []
    for label in labels:
        found = pairing.pictures_of(label)
        pairs += [(picture, label) for picture in found]
        if not found and not _is_list(label):
            problems.append(
                warning(label, "belongs to no picture of any split, so it is left out.")
            )
    return grouped(pairs)


def _read(files: list[str], label_of: dict[str, list[str]], index: Index) -> Reading:
    pictures = [_read_picture(file, label_of.get(file, []), index) for file in files]
    names: dict[UserId, str] = index.names
    if not names:
        names = {id_: str(id_) for id_ in sorted({int(n) for p in pictures for n in p.names})}
    return gather(pictures, names)


def _read_picture(file: str, labels: list[str], index: Index) -> Picture:
    picture = Picture(file, labels[0] if labels else file, UNIT_FRAME)
    try:
        picture.size = image_size(file)
    except BadFile:
        pass  # reported with the other unreadable pictures
    if not labels:
        picture.problems.append(
            warning(file, "has no label file, so it counts as having no objects.")
        )
    elif len({read_bytes(label) for label in labels} if labels[1:] else labels) > 1:
        picture.problems.append(error(file, f"has two label files, {listed(labels)}; keep one."))
    try:
        lines = read_lines(labels[0]) if labels else []
    except BadFile as bad:
        picture.problems.append(bad.problem)
        return picture
    height, width = picture.size
    for place, line in lines:
        if not (row := line.partition("#")[0]):
            continue
        try:
            name, (left, top, right, bottom) = _parse_row(row, index)
        except ValueError as fault:
            picture.problems.append(error(labels[0], f"line {place}: {fault}."))
            continue
        picture.boxes.append((left * width, top * height, right * width, bottom * height))
        picture.names.append(name)
        picture.difficult.append(False)
    return picture


def _parse_row(row: str, index: Index) -> tuple[str, Box]:
    words = row.replace(";", " ").replace(", ", " ").split()
    class_id, *values = map(number, words if len(words) > 1 else row.split(","))
    if not (class_id.is_integer() and 0 <= class_id and (index.names or class_id < MAX_CLASSES)):
        raise ValueError(f"{class_id:g} is not a class id")
    if index.names and int(class_id) not in index.names:
        known = f"{len(index.names)} names, whose ids start at {min(index.names)}"
        raise ValueError(f"the class id {int(class_id)} is past the list of {known}")
    values = values[:4] if index.keypoints else values
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"a row is `class x y width height` or a polygon, not {len(values) + 1} numbers"
        )
    if not all(abs(value) <= _FURTHEST for value in values):
        raise ValueError(
            "coordinates must be finite shares of the picture, from 0 to 1, not pixels"
        )
    name = index.names.get(int(class_id)) or str(int(class_id))
    if len(values) > 4:
        return name, (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    x, y, width, height = values
    return name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
