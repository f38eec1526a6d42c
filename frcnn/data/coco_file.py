"""The parts of a COCO JSON file that detection needs. Polygons are skipped unparsed."""

import json
from typing import Any, TypeVar

import msgspec

from frcnn.data.limits import MAX_JSON_BYTES
from frcnn.data.problems import BadFile, Problem, error
from frcnn.data.sources import Box
from frcnn.data.text import flag, number, read_bytes

Id = int | float | str


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    coco_url: str | None = None  # LVIS has this in place of a file name
    height: float | None = None
    width: float | None = None


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: Box  # left, top, width, height
    area: float | None = None
    iscrowd: bool | None = None


class Category(msgspec.Struct, gc=False):
    id: Id
    name: Id
    supercategory: Any = None


class CocoFile(msgspec.Struct):
    images: list[Image]
    annotations: list[Annotation]
    categories: list[Category]


Record = TypeVar("Record", Image, Annotation, Category)
_NUMBER_KEYS = ("bbox", "area", "height", "width")


def read_coco_file(path: str, problems: list[Problem]) -> CocoFile:
    data = read_bytes(path, MAX_JSON_BYTES)
    try:
        try:
            return msgspec.json.decode(data, type=CocoFile, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError):
            # Slower, but it takes NaN and a byte-order mark, and gets past a bad record.
            return _record_by_record(json.loads(data), path, problems)
    except RecursionError as fault:
        raise BadFile(path, "is nested too deeply to be a COCO file.") from fault
    except ValueError as fault:
        raise BadFile(path, f"is not valid JSON ({fault}); fix it, and save as UTF-8.") from fault


def _record_by_record(document: Any, path: str, problems: list[Problem]) -> CocoFile:
    def records(key: str, kind: type[Record]) -> list[Record]:
        if not isinstance(document, dict) or not isinstance(document.get(key), list):
            raise BadFile(path, f'has no "{key}" list, which COCO labels need.')
        good = []
        for place, record in enumerate(document[key]):
            try:
                good.append(msgspec.convert(_tidied(record), kind, strict=False))
            except (msgspec.ValidationError, ValueError) as fault:
                problems.append(error(path, f"{key}[{place}]: {fault}."))
        return good

    if isinstance(document, dict) and "images" in document:
        document.setdefault("annotations", [])  # an unlabelled test split
    return CocoFile(
        records("images", Image),
        records("annotations", Annotation),
        records("categories", Category),
    )


def _tidied(record: Any) -> Any:
    if not isinstance(record, dict):
        return record
    tidy = {key: _numbers(record[key]) for key in _NUMBER_KEYS if key in record}
    if "iscrowd" in record:
        tidy["iscrowd"] = flag(str(record["iscrowd"]))
    return record | tidy


def _numbers(value: Any) -> Any:
    if isinstance(value, list):
        return [_numbers(item) for item in value]
    return (number(value) if value.strip() else None) if isinstance(value, str) else value
