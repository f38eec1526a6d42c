"""Finding the pictures of a COCO file, which does not say what folder they are in."""

import os

from frcnn.data.pairing import closeness, only_best, shared_start
from frcnn.data.split_names import folder_kind
from frcnn.data.tree import Tree, fold, grouped

_SAMPLE = 50


def locate_pictures(names: list[str], path: str, tree: Tree, kind: str | None) -> tuple[str, ...]:
    """The path of each `file_name`; for a missing picture, where it would be."""
    home = os.path.dirname(path)
    sample = names[:: max(len(names) // _SAMPLE, 1)]
    beside = all(os.path.isfile(os.path.join(home, name)) for name in sample)
    folder = home if beside else _picture_folder(sample, path, tree, kind)
    if folder is None:
        return tuple(f"{home}{os.sep}{name}" for name in names)
    present = set() if beside and tree.is_file else set(tree.pictures)  # spares a walk
    return tuple(
        file
        if (file := f"{folder}{os.sep}{name}") in present
        else _search(name, folder, tree, kind)
        for name in names
    )


def _matches(name: str, tree: Tree) -> list[tuple[str, str]]:
    """The pictures whose paths end most like `name`, each with the folder before that ending."""
    wanted = fold(name).split("/")[::-1]
    lengths = {
        file: shared_start(wanted, fold(file).split(os.sep)[::-1])
        for file in tree.pictures_by_name.get(wanted[0], [])
    }
    longest = max(lengths.values(), default=0)
    return [(file, file.rsplit(os.sep, n)[0]) for file, n in lengths.items() if n == longest]


def _picture_folder(sample: list[str], path: str, tree: Tree, kind: str | None) -> str | None:
    held = grouped((folder, name) for name in sample for _, folder in _matches(name, tree))
    if not held:
        absolute = any(os.path.isabs(name) and os.path.isfile(name) for name in sample)
        return tree.base if absolute else None
    kinds = {folder: folder_kind(folder, tree.base) for folder in held}
    most = max(map(len, held.values()))
    own = [folder for folder in held if kind and kinds[folder] == kind]
    likely = own or [folder for folder, names in held.items() if 2 * len(names) > most]
    home = os.path.dirname(path)
    ranks: dict[str, tuple[int, ...]] = {
        folder: (kinds[folder] is None, *closeness(home, folder), len(held[folder]), folder == home)
        for folder in likely
    }
    # Folders that hold different pictures are not rivals: each has a part of the split.
    leading = set(held[max(ranks, key=ranks.__getitem__)])
    return only_best({f: rank for f, rank in ranks.items() if leading & set(held[f])}, path)


def _search(name: str, folder: str, tree: Tree, kind: str | None) -> str:
    """For a name in another letter case, from another computer, or without its sub-folder."""
    expected = os.path.normpath(os.path.join(folder, name))
    if os.path.isfile(expected):
        return expected
    matches = _matches(name, tree)
    found = [file for file, start in matches if start == folder]
    if not found and "/" not in name:
        parent = os.path.dirname(folder)
        scope = parent if parent.startswith(tree.base + os.sep) else folder
        kinds = (kind, folder_kind(folder, tree.base))
        inside = ((file, start) for file, start in matches if file.startswith(scope + os.sep))
        found = [file for file, start in inside if folder_kind(start, tree.base) in kinds]
    return found[0] if len(found) == 1 else expected
