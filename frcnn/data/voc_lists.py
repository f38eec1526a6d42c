"""VOC's lists of the pictures in each split."""

import os
import re
from pathlib import Path

from frcnn.data.problems import BadFile, Problem, error
from frcnn.data.split_names import is_alias, split_kind
from frcnn.data.text import peek, read_entries
from frcnn.data.tree import (
    Tree,
    by_folder,
    fold,
    grouped,
    stem,
    with_suffix,
    without_picture_suffix,
)

_PRESENCE_FLAG = re.compile(r"\s+(-1|0|1)$")  # ends each line of a per-class list
_MOST_LOOSE_LISTS = 10  # a folder with more text files than this holds something else


def find_lists(tree: Tree) -> dict[str, dict[str, list[str]]]:
    """For each folder that has lists (one a year in VOCdevkit), the list files of each split."""
    folders = by_folder(with_suffix(tree.surroundings, ".txt"))
    homes: dict[str, list[str]] = {}
    for folder, files in folders.items():
        path = Path(folder)
        if (fold(path.parent.name), fold(path.name)) == ("imagesets", "main"):
            homes[str(path.parent.parent)] = files
        elif fold(path.name) == "imagesets":
            homes.setdefault(str(path.parent), files)
    if not homes:  # train.txt or train_list.txt, in whichever folder is nearest the top
        for folder in sorted(folders, key=lambda folder: folder.count(os.sep)):
            named = [file for file in folders[folder] if split_kind(stem(file))]
            if named and len(folders[folder]) <= _MOST_LOOSE_LISTS:
                homes.setdefault(tree.base, named)
    return {home: _lists_by_split(files) for home, files in homes.items()}


def _lists_by_split(files: list[str]) -> dict[str, list[str]]:
    """Per-class lists, such as `cat_train.txt`, count only where the split has no plain one."""
    plain, per_class = [], []
    for file in files:
        name = fold(stem(file))
        prefix, _, split = name.rpartition("_")
        lines = [line.strip() for line in peek(file, 1024).decode().splitlines() if line.strip()]
        flagged = all(map(_PRESENCE_FLAG.search, lines[:-1] or lines))  # the last may be cut short
        if flagged and prefix and is_alias(split):  # even train_val.txt: VOC has a class "train"
            per_class.append((split, file))
        elif is_alias(name) or not flagged:
            plain.append((name, file))
    return grouped(per_class) | grouped(plain)


def by_ending(files: list[str]) -> dict[str, list[str]]:
    """`a/b/c.xml` is found as `c`, `b/c` and `a/b/c`."""
    paths = ((fold(f"{os.path.dirname(f)}/{stem(f)}").replace(os.sep, "/"), f) for f in files)
    return grouped(
        (path.split("/", n)[-1], file)
        for path, file in paths
        for n in range(1, path.count("/") + 1)
    )


def find_entry(entry: str, files: dict[str, list[str]]) -> list[str]:
    """The files that a line of a list names, as `a`, `a.jpg` or `JPEGImages/a.jpg`."""
    name = without_picture_suffix(entry.strip('"').removesuffix(".xml"))
    endings = (fold(name).split("/", n)[-1] for n in range(name.count("/") + 1))
    found = next((files[ending] for ending in endings if ending in files), [])
    found = [file for file in found if stem(file) == name.rpartition("/")[2]] or found
    top = min((file.count(os.sep) for file in found), default=0)
    return [file for file in found if file.count(os.sep) == top]


def look_up(
    list_files: list[str], labels: dict[str, list[str]]
) -> tuple[list[str], list[tuple[str, str]], list[Problem]]:
    """The XML files that the lists name, the (name, list) pairs that have none, and errors."""
    found: dict[str, None] = {}
    absent, faults = {}, []
    for list_file in list_files:
        try:
            entries = read_entries(list_file)
        except BadFile as bad:
            faults.append(bad.problem)
            continue
        kind = split_kind(stem(list_file))
        for entry in entries:
            name = entry if find_entry(entry, labels) else _PRESENCE_FLAG.sub("", entry)
            files = find_entry(name, labels)
            files = [file for file in files if split_kind(Path(file).parent.name) == kind] or files
            if len(files) > 1:
                message = f"{name} may be {files[0]} or {files[1]}; give its folder too."
                faults.append(error(list_file, message))
            if files:
                found[files[0]] = None
            elif not name.startswith("#"):
                absent[name] = list_file
    return list(found), list(absent.items()), faults
