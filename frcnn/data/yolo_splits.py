"""The pictures of each YOLO split: from the index, from lists, or from the folders."""

import os

from frcnn.data.images import PICTURE_SUFFIXES
from frcnn.data.pairing import Pairing
from frcnn.data.problems import Problem, error, warning
from frcnn.data.sources import split_by_folder
from frcnn.data.split_names import is_alias, split_kind
from frcnn.data.text import peek, read_entries
from frcnn.data.tree import Tree, fold, grouped, stem, walk, with_suffix
from frcnn.data.yolo_index import Index, as_on_disk, label_files, resolve


def is_list(file: str) -> bool:
    lines = peek(file, 1024).decode().lower().splitlines()
    return any(line.strip('" \t').endswith(PICTURE_SUFFIXES) for line in lines)


def plain_lists(tree: Tree) -> dict[str, list[str]]:
    """Darknet's train.txt and valid.txt, where there is no index to name them."""
    files = (f for f in with_suffix(tree.surroundings, ".txt") if os.path.dirname(f) == tree.base)
    return {stem(file): [file] for file in files if split_kind(stem(file)) and is_list(file)}


def labels_near(pictures: list[str]) -> list[str]:
    """The text files beside these pictures, and in their `labels` folders."""
    folders = {os.path.dirname(picture) for picture in pictures}
    twins = {_twin(folder, "images", "labels") for folder in folders} - folders
    found = folders.union(filter(None, map(as_on_disk, twins)))
    return [label for folder in found for label in label_files(walk(folder, 1))]


def folder_splits(tree: Tree) -> tuple[dict[str, list[str]], list[str]]:
    """The splits that the folders' names give, and the label files."""
    labels = label_files(tree.files)
    pairing = Pairing(labels, tree.pictures, tree.base)
    label_of = {picture: label for label in labels for picture in pairing.pictures_of(label)}
    # A folder with no labelled picture, such as one of drawings, is no part of the set.
    folders = {os.path.dirname(picture) for picture in label_of}
    pictures = [file for file in tree.pictures if os.path.dirname(file) in folders]
    pictures = pictures or _imagined_pictures(labels)
    splits = split_by_folder(tree, [(file, label_of.get(file, file)) for file in pictures])
    return grouped(zip(splits, pictures, strict=True)), labels


def indexed_splits(
    index: Index, home: str, problems: list[Problem], errors: dict[str, list[Problem]]
) -> dict[str, list[str]]:
    """`errors` are kept by split, so that a set without its training pictures can be scored."""
    bases = [home]
    if index.prefix:  # often another computer's, or relative to a tool's own folder
        literal = as_on_disk(os.path.join(home, os.path.expanduser(index.prefix)))
        bases.insert(0, literal or resolve(index.prefix, [home]) or home)
    splits = {}
    for name, places in index.splits.items():
        pictures = []
        for place in places:
            found = _pictures_at(place, bases)
            if not found:
                found = _respelled(place, bases)
                instead = f"; {os.path.dirname(found[0])} is read instead" if found else ""
                message = f"names {place} as its {name} split, but it is missing or empty{instead}."
                if not found and split_kind(name) == "train":
                    errors.setdefault(name, []).append(error(index.path, message))
                else:
                    problems.append(warning(index.path, message))
            pictures += found
        if pictures or name in errors:
            splits[name] = list(dict.fromkeys(pictures))
    return splits


def _twin(path: str, old: str, new: str) -> str:
    """The path with its last folder called `old` replaced."""
    parts = path.replace("\\", "/").split("/")
    places = [n for n, part in enumerate(parts) if fold(part) == old]
    return "/".join([*parts[: places[-1]], new, *parts[places[-1] + 1 :]]) if places else path


def _imagined_pictures(labels: list[str]) -> list[str]:
    """Where the pictures would be, for a set that has only labels."""
    return [os.path.normpath(_twin(label, "labels", "images"))[:-4] + ".jpg" for label in labels]


def _respelled(place: str, bases: list[str]) -> list[str]:
    """The pictures in `val/images`, where the index says `valid/images`."""
    for word in ("val", "valid", "validation"):
        parts = [
            word if is_alias(part) and split_kind(part) == "val" else part
            for part in place.split("/")
        ]
        if found := _pictures_at("/".join(parts), bases):
            return found
    return []


def _pictures_at(place: str, bases: list[str]) -> list[str]:
    path = resolve(place, bases)
    if path and os.path.isfile(path):
        return _listed_pictures(path, [os.path.dirname(path), *bases])
    if path and (pictures := with_suffix(walk(path), *PICTURE_SUFFIXES)):
        return pictures
    labels = resolve(_twin(place, "images", "labels"), bases)
    return _imagined_pictures(label_files(walk(labels))) if labels else []


def _listed_pictures(list_file: str, bases: list[str]) -> list[str]:
    entries = (entry.strip('"').rpartition("/")[::2] for entry in read_entries(list_file))
    pictures = []
    for written, names in grouped(entries).items():
        folder = _listed_folder(written, bases)
        present = with_suffix(walk(folder, 1), *PICTURE_SUFFIXES)
        exact = {os.path.basename(file): file for file in present}
        loose = {fold(key): file for name, file in exact.items() for key in (stem(name), name)}
        pictures += [exact.get(n) or loose.get(fold(n)) or os.path.join(folder, n) for n in names]
    return pictures


def _listed_folder(written: str, bases: list[str]) -> str:
    if found := resolve("images" if written in ("", ".") else written, bases):
        return found
    if labels := resolve(_twin(written, "images", "labels"), bases):
        return os.path.normpath(_twin(labels, "labels", "images"))
    return os.path.normpath(os.path.join(bases[0], written))
