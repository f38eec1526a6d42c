"""YOLO: one text file a picture, whose rows are `class x y width height` as shares of it."""

import os
from contextlib import suppress
from functools import partial

from frcnn.data.images import image_size
from frcnn.data.limits import MAX_CLASSES
from frcnn.data.pairing import Pairing
from frcnn.data.problems import BadFile, Problem, error, listed, warning
from frcnn.data.sources import NO_LABEL_FILE, Box, Layout, Picture, Reading, Source, gather
from frcnn.data.split_names import usual_names
from frcnn.data.text import number, read_lines
from frcnn.data.tree import Tree, by_folder, grouped
from frcnn.data.yolo_index import Index, find_index, has_rows, label_files, names_from_files
from frcnn.data.yolo_splits import folder_splits, indexed_splits, is_list, labels_near, plain_lists

UNIT_FRAME = (1, 1)  # the size given to a picture that cannot be opened
_FURTHEST = 2.0  # a box may overhang its picture, but larger numbers are pixels


def find_yolo(tree: Tree, *, trust_index: bool) -> Layout | None:
    """With `trust_index`, an index is enough: its labels may be somewhere else."""
    folders = by_folder(label_files(tree.files)).values()
    labels = [file for files in folders if any(map(has_rows, files[:1000])) for file in files]
    index = find_index(tree) if labels or trust_index else None
    if index is None and not labels:
        return None
    home = os.path.dirname(index.path) if index else tree.base
    if index is None:
        names = names_from_files(tree.surroundings)
        index = Index(os.path.dirname(labels[0]), names, plain_lists(tree))
    problems: list[Problem] = []
    errors: dict[str, list[Problem]] = {}
    if not index.names:
        problems.append(warning(index.path, "has no class names; add them in classes.txt."))
    if index.splits:
        splits = indexed_splits(index, home, problems, errors)
    else:
        splits, labels = folder_splits(Tree(tree.folder) if tree.is_file else tree)
    pictures = list(dict.fromkeys(file for files in splits.values() for file in files))
    labels_of = _pair(sorted({*labels, *labels_near(pictures)}), pictures, home, problems)
    read = partial(_read, labels_of, index)
    sources = [
        Source(name, usual, partial(read, files, errors.get(name, [])), bool(index.names))
        for (name, files), usual in zip(splits.items(), usual_names(splits), strict=True)
    ]
    return Layout("YOLO", index.path, sources, problems)


def _pair(
    labels: list[str], pictures: list[str], base: str, problems: list[Problem]
) -> dict[str, list[str]]:
    """The label files of each picture."""
    pairing = Pairing(labels, pictures, base)
    pairs = []
    for label in labels:
        found = pairing.pictures_of(label)
        pairs += [(picture, label) for picture in found]
        if not found and not is_list(label):
            problems.append(warning(label, "has no picture in any split, so it is left out."))
    return grouped(pairs)


def _read(
    labels_of: dict[str, list[str]], index: Index, files: list[str], errors: list[Problem]
) -> Reading:
    pictures = [_read_picture(file, labels_of.get(file, []), index) for file in files]
    used = (name for picture in pictures for name in picture.names)
    reading = gather(pictures, index.names or {n: str(n) for n in sorted(set(map(int, used)))})
    reading.problems += errors
    return reading


def _read_picture(file: str, labels: list[str], index: Index) -> Picture:
    picture = Picture(file, labels[0] if labels else file, UNIT_FRAME)
    with suppress(BadFile):  # reported with the other unreadable pictures
        picture.size = image_size(file)
    if not labels:
        picture.problems.append(warning(file, NO_LABEL_FILE))
        return picture
    try:
        lines, *copies = map(read_lines, labels)
    except BadFile as bad:
        picture.problems.append(bad.problem)
        return picture
    if any(copy != lines for copy in copies):
        picture.problems.append(error(file, f"has two label files, {listed(labels)}; keep one."))
    height, width = picture.size
    for place, line in lines:
        try:
            if row := line.partition("#")[0]:
                name, (left, top, right, bottom) = _parse_row(row, index)
                picture.add(name, (left * width, top * height, right * width, bottom * height))
        except ValueError as fault:
            picture.problems.append(error(labels[0], f"line {place}: {fault}."))
    return picture


def _parse_row(row: str, index: Index) -> tuple[str, Box]:
    words = row.replace(";", " ").replace(", ", " ").split()
    class_id, *values = map(number, words if len(words) > 1 else row.split(","))
    name = _class_name(class_id, index)
    values = values[:4] if index.keypoints else values
    if len(values) < 4 or len(values) % 2:
        found = f"{len(values) + 1} numbers"
        raise ValueError(f"a row is `class x y width height` or a polygon, not {found}")
    if not all(abs(value) <= _FURTHEST for value in values):
        raise ValueError("coordinates must be finite shares of the picture (0 to 1), not pixels")
    if len(values) > 4:
        return name, (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    x, y, width, height = values
    return name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def _class_name(class_id: float, index: Index) -> str:
    if not class_id.is_integer() or class_id < 0 or (class_id >= MAX_CLASSES and not index.names):
        raise ValueError(f"{class_id:g} is not a class id")
    if index.names and int(class_id) not in index.names:
        known = f"{len(index.names)} names, whose ids start at {min(index.names)}"
        raise ValueError(f"the class id {class_id:g} is past the list of {known}")
    return index.names.get(int(class_id)) or str(int(class_id))
