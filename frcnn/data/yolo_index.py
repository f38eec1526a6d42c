"""A YOLO set's index: Ultralytics' YAML file or Darknet's .data file, and its class names."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from frcnn.annotations import UserId
from frcnn.data.limits import MAX_YAML_BYTES
from frcnn.data.problems import BadFile
from frcnn.data.split_names import split_kind
from frcnn.data.text import class_name, peek, read_lines, read_text
from frcnn.data.tree import Tree, fold, walk, with_suffix

_INDEX_KEY = re.compile(rb"""(^|[{,])\s*["']?(names|nc)["']?\s*[:=]""", re.I | re.M)
_ROW = re.compile(rb"^[ \t]*\d[\d.]*([ \t,;]+[-+.\d][-+.\deE]*){4}", re.MULTILINE)
_NOTES = ("readme.", "license.", "licence.", "notes.")
_SPLIT_KEY = re.compile(r"[a-z]+[_-]?\d*")
_NAME_FILES = ("classes.txt", "labels.txt", "names.txt", "class_names.txt", "_darknet.labels")


@dataclass
class Index:
    path: str = field(compare=False)
    names: dict[UserId, str]
    splits: dict[str, list[str]]  # folders of pictures, or lists of them, as written
    prefix: str = ""  # the `path` key
    keypoints: bool = False  # rows go on after the box


def find_index(tree: Tree) -> Index | None:
    files = with_suffix(tree.files, ".yaml", ".yml") or with_suffix(tree.files, ".data")
    files = [file for file in files if tree.is_file or _INDEX_KEY.search(peek(file, 2**18))]
    top = min((file.count(os.sep) for file in files), default=0)
    indexes = [_read_index(file) for file in files if file.count(os.sep) == top]
    indexes = [index for index in indexes if index.splits] or indexes
    for other in indexes[1:]:
        if other != indexes[0] or os.path.dirname(other.path) != os.path.dirname(indexes[0].path):
            both = f"{indexes[0].path} and {other.path}"
            raise BadFile(tree.root, f"has two YOLO indexes, {both}; give one as data.root.")
    return indexes[0] if indexes else None


def has_rows(file: str) -> bool:
    return bool(_ROW.search(peek(file, 512)))


def label_files(files: list[str]) -> list[str]:
    """The text files, but for class names and notes."""
    return [
        file
        for file in with_suffix(files, ".txt")
        if not fold(os.path.basename(file)).startswith(_NAME_FILES + _NOTES) or has_rows(file)
    ]


def names_from_files(files: list[str]) -> dict[UserId, str]:
    named = (f for f in files if fold(os.path.basename(f)) in _NAME_FILES or f.endswith(".names"))
    lists = {_read_names(f): f for f in named if not has_rows(f)}
    if len(lists) > 1:
        first, second, *_ = lists.values()
        raise BadFile(first, f"and {second} list different classes; keep the right one.")
    return dict(enumerate(next(iter(lists), ())))


def _read_names(file: str) -> tuple[str, ...]:
    return tuple(class_name(line) for _, line in read_lines(file))


def resolve(written: str, bases: list[str]) -> str | None:
    """Find a path that may have been written on another computer, by its longest ending.

    Roboflow's `../train/images` means `train/images`, so `..` is tried without first.
    """
    written = os.path.expanduser(written.strip().replace("\\", "/"))
    parts = [part for part in written.split("/") if part not in ("", ".", "..")]
    # An ending keeps the word for its split: `valid/images` is not `images`.
    last = max((n for n, part in enumerate(parts) if split_kind(part)), default=len(parts) - 1)
    endings = ["/".join(parts[n:]) for n in range(max(last, 0) + 1)]
    endings.insert(1 if written.startswith("..") else 0, written)
    found = (as_on_disk(os.path.join(base, ending)) for ending in endings for base in bases)
    return next(filter(None, found), None)


def as_on_disk(path: str) -> str | None:
    """The path as the disk spells it, in any letter case."""
    path = os.path.normpath(path)
    if os.path.lexists(path):
        return path
    parent, name = os.path.split(path)
    folder = as_on_disk(parent) if name and parent else None
    if folder is None or not os.path.isdir(folder) or not os.access(folder, os.R_OK):
        return None
    return next(
        (os.path.join(folder, n) for n in os.listdir(folder) if fold(n) == fold(name)), None
    )


def _read_index(path: str) -> Index:
    keys = {key.strip().lower(): value for key, value in _read_keys(path).items()}
    splits = {
        key: paths
        for key, value in keys.items()
        if split_kind(key) and _SPLIT_KEY.fullmatch(key) and (paths := _paths(value, key, path))
    }
    prefix = "".join(_paths(keys.get("path", ""), "path", path)[:1])
    names = _names(keys.get("names", ""), path)
    count = keys.get("nc", "")
    if names and isinstance(count, str) and count.isdecimal() and count != str(len(names)):
        raise BadFile(path, f"has nc: {count}, but {len(names)} names; make them agree.")
    return Index(path, names, splits, prefix, "kpt_shape" in keys)


def _read_keys(path: str) -> dict[str, Any]:
    text = read_text(path, MAX_YAML_BYTES).replace("\N{NO-BREAK SPACE}", " ")  # from a web page
    if path.lower().endswith(".data"):
        return dict(line.partition("=")[::2] for line in text.splitlines())
    try:
        # BaseLoader makes only strings, so the classes `no` and `010` stay as typed.
        keys = yaml.load(text.expandtabs(2), yaml.BaseLoader)
    except RecursionError as fault:
        raise BadFile(path, "is nested too deeply to be a YOLO index.") from fault
    except yaml.YAMLError as fault:
        detail = str(fault).replace('in "<unicode string>",', "at")
        raise BadFile(path, f"is not valid YAML: {' '.join(detail.split())}") from fault
    if not isinstance(keys, dict):
        raise BadFile(path, "needs the keys `train` and `names`.")
    return keys


def _paths(value: Any, key: str, path: str) -> list[str]:
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in values):
        raise BadFile(path, f"`{key}` must be a path or a list of paths.")
    return [
        item.strip().replace("\\", "/")
        for item in values
        if item.strip().lower() not in ("", "null", "none", "~")
    ]


def _names(value: Any, path: str) -> dict[UserId, str]:
    home = os.path.dirname(path)
    if isinstance(value, str):
        if not value.strip():
            return names_from_files(walk(home, 2))
        if (file := resolve(value, [home])) is None:
            raise BadFile(path, f"`names` is neither a list nor a file that exists: {value[:80]}")
        return dict(enumerate(_read_names(file)))
    pairs = value.items() if isinstance(value, dict) else ((str(n), v) for n, v in enumerate(value))
    names = {}
    for key, name in pairs:
        if not (key.isdecimal() and len(key) < 10 and isinstance(name, str) and name.strip()):
            raise BadFile(
                path, f"`names` must give each class id a name in quotes; see {key[:40]}."
            )
        names[int(key)] = class_name(name)
    return dict(sorted(names.items()))
