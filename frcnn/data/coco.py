"""COCO: one JSON file a split."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from frcnn.annotations import Annotations, UserId
from frcnn.data.coco_file import CocoFile, Id, Image, read_coco_file
from frcnn.data.coco_pictures import locate_pictures
from frcnn.data.problems import Problem, counted, error, listed, warning
from frcnn.data.sources import Layout, Reading, Source
from frcnn.data.split_names import folder_kind, own_kind, split_kind, usual_names
from frcnn.data.text import class_name, peek
from frcnn.data.tree import Tree, fold, stem, with_suffix

_COCO_LIST = re.compile(rb'"(images|annotations)"\s*:\s*\[\s*[{\]]')
_COCO_RECORD = re.compile(rb'"(file_name|coco_url|bbox|segmentation|categories)"')
_LARGE = 2**25  # bytes; a smaller file is read in a tenth of a second
_PEEK = 2**22  # bytes; the categories may come first
_NO_BOXES = ("captions", "image_info", "panoptic")
_OTHER_TASKS = ("person_keypoints", "stuff", "labels")  # left aside where instances exist
_BACKGROUND = ("background", "n/a")


def find_coco(tree: Tree) -> Layout | None:
    files = with_suffix(tree.files, ".json")
    if not tree.is_file:
        files = [file for file in files if _is_coco(file)]
        if any(fold(stem(file)).startswith("instances") for file in files):
            files = [file for file in files if not fold(stem(file)).startswith(_OTHER_TASKS)]
    if not files:
        return None
    names = [_name(file, tree) for file in files]
    if len(set(names)) < len(names):
        names = [Path(file).relative_to(tree.folder).with_suffix("").as_posix() for file in files]
    sources = [
        Source(name, usual, partial(_read, file, tree, split_kind(name)), _is_large(file))
        for file, name, usual in zip(files, names, usual_names(names), strict=True)
    ]
    return Layout("COCO", files[0], sources)


def _is_coco(file: str) -> bool:
    """A damaged file with a usual name counts too, so that its split is not silently lost."""
    name, start = fold(stem(file)), peek(file, _PEEK)
    if name.startswith(_NO_BOXES) or start.startswith(b"["):
        return False
    if name.startswith(("instances", "_annotations.coco")) or (split_kind(name) and not start):
        return True
    return bool(_COCO_LIST.search(start) and _COCO_RECORD.search(start))


def _is_large(file: str) -> bool:
    return os.path.isfile(file) and os.path.getsize(file) > _LARGE


def _name(file: str, tree: Tree) -> str:
    name = fold(stem(file)).removeprefix("instances_")
    if split_kind(name):
        return name
    folder = os.path.dirname(file)
    kind = folder_kind(folder, tree.base) or own_kind(folder)
    return kind or name.strip("_").removesuffix(".coco")


def _read(path: str, tree: Tree, kind: str | None) -> Reading:
    problems: list[Problem] = []
    coco = read_coco_file(path, problems)
    images = _distinct_images(coco.images, path, problems)
    categories = _category_names(coco, path, problems)
    objects = coco.annotations
    image = _places([o.image_id for o in objects], [i.id for i in images], "image", path, problems)
    category = _places(
        [o.category_id for o in objects], list(categories), "category", path, problems
    )
    uses = dict(
        zip(categories, np.bincount(category + 1, minlength=len(categories) + 1)[1:], strict=True)
    )
    names, class_ids = _classes(coco, categories, uses, path, problems)
    index = {name: label for label, name in enumerate(class_ids)}
    labels = np.array([index.get(name, -1) for name in categories.values()], np.int64)

    known = np.flatnonzero((image >= 0) & (category >= 0))
    rows = known[np.argsort(image[known], kind="stable")]
    boxes, areas = _geometry(coco)
    sizes = np.array([(i.height, i.width) for i in images], np.float64).reshape(-1, 2)
    sizes[~((sizes >= 1) & (sizes < 2**31)).all(1)] = 0
    annotations = Annotations(
        name="",
        classes=tuple(class_ids),
        class_ids=tuple(class_ids.values()),
        image_ids=tuple(_user_id(i.id) for i in images),
        files=locate_pictures([_file_name(i) for i in images], path, tree, kind),
        sizes=sizes.astype(np.int64),
        offsets=np.searchsorted(image[rows], np.arange(len(images) + 1)),
        boxes=boxes[rows],
        labels=labels[category[rows]],
        areas=areas[rows],
        crowd=np.array([o.iscrowd for o in objects], bool)[rows],
        difficult=np.zeros(len(rows), bool),
    )
    return Reading(annotations, [path] * len(images), problems, names)


def _geometry(coco: CocoFile) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    numbers = chain.from_iterable([o.bbox for o in coco.annotations])
    boxes = np.fromiter(numbers, np.float64, 4 * len(coco.annotations)).reshape(-1, 4)
    areas = np.array([o.area for o in coco.annotations], np.float64)  # None becomes NaN
    given = np.isfinite(areas) & (areas >= 0)  # -1 would be in no size band, and never scored
    with np.errstate(invalid="ignore", over="ignore"):  # such boxes are reported later
        areas = np.where(given, areas, boxes[:, 2] * boxes[:, 3])
        boxes[:, 2:] += boxes[:, :2]
    return boxes, areas


def _user_id(value: Id) -> UserId:
    if isinstance(value, float):
        return int(value) if value.is_integer() else str(value)
    return value


def _loose_id(value: Id) -> UserId:
    """7, 7.0 and "7" are one id."""
    text = str(_user_id(value)).strip()
    return int(text) if text.isdecimal() and len(text) < 100 else text


def _file_name(image: Image) -> str:
    from_url = "/".join((image.coco_url or "").split("/")[-2:]) if not image.file_name else ""
    return image.file_name.strip().replace("\\", "/") or from_url or f"{image.id}.jpg"


def _places(
    references: list[Id], ids: Sequence[Id], kind: str, path: str, problems: list[Problem]
) -> NDArray[np.int64]:
    """Where each reference is in `ids`, or -1."""
    index = {id_: place for place, id_ in enumerate(ids)}
    if strangers := set(references) - index.keys():
        loose = {_loose_id(id_): place for id_, place in index.items()}
        index |= {id_: loose.get(_loose_id(id_), -1) for id_ in strangers}
    places = np.fromiter(map(index.__getitem__, references), np.int64, len(references))
    if unknown := sorted(repr(id_) for id_ in strangers if index[id_] < 0):
        count = counted(int((places < 0).sum()), "annotation")
        problems.append(error(path, f"no {kind} has the id {listed(unknown)}, given in {count}."))
    return places


def _distinct_images(images: list[Image], path: str, problems: list[Problem]) -> list[Image]:
    first: dict[Id, Image] = {}
    for image in images:
        earlier = first.setdefault(image.id, image)
        if earlier is not image and _file_name(earlier) != _file_name(image):
            both = f"{_file_name(earlier)} and {_file_name(image)}"
            problems.append(error(path, f"{both} share the id {image.id!r}; give each its own."))
    names = Counter(image.file_name for image in first.values() if image.file_name)
    if twice := [name for name, count in names.items() if count > 1]:
        message = "under two ids, so each copy's objects are background in the other"
        problems.append(warning(path, f"lists {listed(twice)} {message}."))
    return list(first.values())


def _category_names(coco: CocoFile, path: str, problems: list[Problem]) -> dict[UserId, str]:
    """In the order of the ids, so that the order of the list changes nothing."""
    names: dict[UserId, str] = {}
    for category in coco.categories:
        name = class_name(str(category.name))
        earlier = names.setdefault(_user_id(category.id), name)
        if earlier != name:
            message = f'the categories "{earlier}" and "{name}" share the id {category.id!r}.'
            problems.append(error(path, message))
    order = sorted(names, key=lambda id_: (isinstance(key := _loose_id(id_), str), key))
    return {id_: names[id_] for id_ in order}


def _classes(
    coco: CocoFile,
    categories: dict[UserId, str],
    uses: dict[UserId, int],
    path: str,
    problems: list[Problem],
) -> tuple[dict[UserId, str], dict[str, UserId]]:
    """The name of each id and the id of each name, unused dummy categories aside.

    Roboflow's dummy is the parent of all the others, and may have the name of one of them.
    """
    parents = {str(c.supercategory) for c in coco.categories if c.supercategory != c.name}
    first = next(iter(categories), None)
    names = {
        id_: name
        for id_, name in categories.items()
        if uses[id_]
        or not (name.strip("_").lower() in _BACKGROUND or (id_ == first and name in parents))
    }
    ids: dict[str, UserId] = {}
    for id_, name in names.items():
        if name not in ids or uses[id_] > uses[ids[name]]:
            ids[name] = id_
    for name, count in Counter(name for id_, name in names.items() if uses[id_]).items():
        if count > 1:
            problems.append(warning(path, f'{count} categories named "{name}" count as one class.'))
    return names, ids
