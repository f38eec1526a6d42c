"""COCO results files, which name images and classes by the user's own ids."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path, PureWindowsPath

import msgspec
import numpy as np
import webencodings

from frcnn.annotations import Annotations, Results, UserId
from frcnn.errors import UserError
from frcnn.files import write_atomically
from frcnn.metrics.overlaps import Flags, Floats, Ints, to_xywh

MAX_BYTES = 8 << 30
_FORM = '[{"image_id": 1, "category_id": 1, "bbox": [x, y, width, height], "score": 0.9}, ...]'
Id = int | float | str


class _Row(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, float, float, float]
    score: float


class _Wrapped(msgspec.Struct):
    """Some tools write their results as a whole COCO data set."""

    annotations: list[_Row]


def write_results(path: Path, annotations: Annotations, results: Results) -> None:
    """Every digit is kept, so that the file scores exactly as `results` do."""
    rows = map(
        _Row,
        np.array(annotations.image_ids, dtype=object)[results.image_index].tolist(),
        np.array(annotations.class_ids, dtype=object)[results.labels].tolist(),
        zip(*to_xywh(results.boxes).T.tolist(), strict=True),
        results.scores.tolist(),
    )
    write_atomically(path, msgspec.json.encode(list(rows)))


def read_results(
    path: Path, annotations: Annotations, labels_by_id: Mapping[UserId, int] | None = None
) -> Results:
    """An image may also be given by its file's name, and a class by its name.

    `labels_by_id` adds further ids of classes, where two categories share a name.
    """
    rows = _decode(path)
    boxes = np.fromiter(chain.from_iterable(row.bbox for row in rows), np.float64).reshape(-1, 4)
    scores = np.array([row.score for row in rows], np.float64)
    _check_boxes(path, boxes, scores, annotations)
    boxes[:, 2:] += boxes[:, :2]

    file_names = enumerate(PureWindowsPath(file).name for file in annotations.files)
    images = _indices([row.image_id for row in rows], enumerate(annotations.image_ids), file_names)
    aliases = [(label, alias) for alias, label in (labels_by_id or {}).items()]
    class_ids = [*enumerate(annotations.class_ids), *aliases]
    labels = _indices([row.category_id for row in rows], class_ids, enumerate(annotations.classes))
    for key, indices, known, remedy in (
        ("image_id", images, annotations.image_ids, "Choose the right split with split=NAME"),
        ("category_id", labels, annotations.class_ids, "Write the ids that the labels use"),
    ):
        if (indices < 0).any():
            unknown = getattr(rows[indices.argmin()], key)
            examples = ", ".join(map(repr, known[:8])) + (", ..." if len(known) > 8 else "")
            problem = (
                f"{key} {unknown!r} is not in the split {annotations.name}, which has {examples}"
            )
            raise _refusal(path, indices < 0, f"{problem}. {remedy}.")
    return Results(images, boxes, scores, labels)


def _decode(path: Path) -> list[_Row]:
    if not path.is_file():
        raise UserError(f"There is no file {path}. detections= takes a COCO results file.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES >> 30} GiB. Keep fewer detections an image.")
    content = path.read_bytes()
    try:
        text, _ = webencodings.decode(content, "utf-8", errors="strict")
        rows = msgspec.json.decode(text, type=list[_Row] | _Wrapped, strict=False)
    except (ValueError, RecursionError) as error:
        if re.search(rb"[\[,:]\s*-?(NaN|Infinity)\b", content):
            raise UserError(
                f"{path} holds NaN or Infinity. Every number must be finite."
            ) from error
        raise UserError(
            f"{path} is not a COCO results file: {error}. The form is {_FORM}"
        ) from error
    return rows.annotations if isinstance(rows, _Wrapped) else rows


def _check_boxes(path: Path, boxes: Floats, scores: Floats, annotations: Annotations) -> None:
    finite = np.isfinite(boxes).all(axis=1) & np.isfinite(scores)
    if not finite.all():
        raise _refusal(path, ~finite, "the box or score is not a finite number.")
    inverted = (boxes[:, 2] < 0) | (boxes[:, 3] < 0)
    if inverted.any():
        raise _refusal(path, inverted, "a side is negative. A bbox is [x, y, width, height].")
    if 0 < boxes.max(initial=0) <= 1 < annotations.boxes.max(initial=0):
        raise UserError(f"{path}: no coordinate is above 1, so they look normalised. Give pixels.")


def _refusal(path: Path, bad: Flags, problem: str) -> UserError:
    others = f" (and {bad.sum() - 1:,} more)" if bad.sum() > 1 else ""
    return UserError(f"{path}, detection {bad.argmax() + 1}{others}: {problem}")


def _indices(given: list[Id], *namings: Iterable[tuple[int, UserId]]) -> Ints:
    """Each id's index in the first naming that has it, or -1.

    7, "7" and "007" are alike, as are "Cat" and "cat", where that leaves no doubt.
    """
    index_of: dict[Id, int] = dict.fromkeys(given, -1)
    for naming in map(list, namings):
        if -1 not in index_of.values():
            break
        for spelling in (str, _plain):
            places = defaultdict(set)
            for index, name in naming:
                places[spelling(name)].add(index)
            for key, known in index_of.items():
                if known < 0 and len(places[spelling(key)]) == 1:
                    [index_of[key]] = places[spelling(key)]
    return np.fromiter(map(index_of.__getitem__, given), np.int64, len(given))


def _plain(value: object) -> str:
    text = unicodedata.normalize("NFC", str(value)).strip().casefold()
    return re.sub(r"^0*(\d+)(\.0*)?$", r"\1", text)
