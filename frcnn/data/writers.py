"""A model's detections as a COCO, VOC or YOLO data set, to be corrected and trained on."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path, PurePath
from typing import IO, Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np
import yaml
from numpy.typing import ArrayLike

from frcnn.data.images import PICTURE_SUFFIXES, Size
from frcnn.data.tree import stem
from frcnn.errors import UserError
from frcnn.files import replacing, write_atomically

LabelFormat = Literal["coco", "voc", "yolo"]
Objects = list[tuple[int, list[float]]]  # label and xyxy box
MARK = "model-labelled"


class LabelWriter:
    """Takes one picture at a time and keeps nothing of it in memory."""

    def __init__(self, folder: Path, classes: Sequence[str], stack: ExitStack) -> None:
        self.folder, self.classes = folder, list(classes)
        self._start(stack)

    def add(
        self,
        file: str | Path,
        name: str | PurePath,
        size: Size,
        boxes: ArrayLike,
        labels: ArrayLike,
    ) -> None:
        """Put the picture `file` at images/`name`. `boxes` are xyxy in its upright `size`."""
        parts = [part.lstrip(".") for part in PurePath(name).parts if part.strip("./\\")]
        suffix = PurePath(name).suffix
        suffix = suffix if suffix.lower() in PICTURE_SUFFIXES else ".jpg"
        wanted = PurePath(*parts[:-1], stem(parts[-1]) + suffix)
        # a.jpg and a.png cannot share one label file, so the second becomes a-2.png.
        names = (wanted.with_stem(f"{wanted.stem}-{n}") if n > 1 else wanted for n in count(1))
        free = next(name for name in names if not self._taken(name))
        # A copy, since through a link a labelling tool's edits would change the original.
        with replacing(_new(self.folder / "images" / free)) as scratch:
            shutil.copyfile(file, scratch)
        corners = np.asarray(boxes, np.float64).reshape(-1, 4).round(4).tolist()
        objects = list(zip(np.asarray(labels, np.int64).tolist(), corners, strict=True))
        self._write(free, int(size[0]), int(size[1]), objects)

    def _taken(self, name: PurePath) -> bool:
        label = self._label_file(name)
        return (self.folder / "images" / name).exists() or bool(label and label.exists())

    def _label_file(self, name: PurePath) -> Path | None:
        return None

    def _start(self, stack: ExitStack) -> None:
        """Open what stays open, and leave its closing to `stack`."""

    def _write(self, name: PurePath, height: int, width: int, objects: Objects) -> None:
        raise NotImplementedError


class _CocoWriter(LabelWriter):
    def _start(self, stack: ExitStack) -> None:
        self._images = _open_whole(self.folder / f"{MARK}.json", stack)
        self._objects = stack.enter_context(tempfile.TemporaryFile("w+", dir=self.folder))
        self._image_count = self._object_count = 0
        categories = [{"id": id_, "name": name} for id_, name in enumerate(self.classes, 1)]
        head = json.dumps({"info": {"description": MARK}, "licenses": [], "categories": categories})
        self._images.write(head[:-1] + ',\n"images": [\n')
        stack.callback(self._finish)

    def _write(self, name: PurePath, height: int, width: int, objects: Objects) -> None:
        self._image_count += 1
        image = {"file_name": f"images/{name.as_posix()}", "height": height, "width": width}
        _append(self._images, self._image_count, image)
        for label, (left, top, right, bottom) in objects:
            self._object_count += 1
            box = [left, top, round(right - left, 4), round(bottom - top, 4)]
            record = {"image_id": self._image_count, "category_id": label + 1, "bbox": box}
            _append(
                self._objects, self._object_count, record | {"area": box[2] * box[3], "iscrowd": 0}
            )

    def _finish(self) -> None:
        self._images.write('\n],\n"annotations": [\n')
        self._objects.seek(0)
        shutil.copyfileobj(self._objects, self._images)
        self._images.write("\n]}\n")


class _VocWriter(LabelWriter):
    def _label_file(self, name: PurePath) -> Path:
        return self.folder / "Annotations" / name.with_suffix(".xml")

    def _start(self, stack: ExitStack) -> None:
        self._list = _open_whole(self.folder / "ImageSets" / "Main" / "train.txt", stack)

    def _write(self, name: PurePath, height: int, width: int, objects: Objects) -> None:
        root = Element("annotation")
        _add_texts(root, filename=name.name)
        _add_texts(SubElement(root, "source"), annotation=MARK)
        _add_texts(SubElement(root, "size"), width=width, height=height, depth=3)
        for label, (left, top, right, bottom) in objects:
            element = SubElement(root, "object")
            _add_texts(
                element, name=self.classes[label], pose="Unspecified", truncated=0, difficult=0
            )
            # VOC counts from 1 and includes both ends, so it has no box without area.
            xmin, ymin = (
                round(a + 1, 4) if a < b else b for a, b in ((left, right), (top, bottom))
            )
            _add_texts(SubElement(element, "bndbox"), xmin=xmin, ymin=ymin, xmax=right, ymax=bottom)
        ElementTree.indent(root)
        _write_new(self._label_file(name), ElementTree.tostring(root, "unicode") + "\n")
        entry = name.with_suffix("").as_posix()
        self._list.write(f"./{entry}\n" if entry.startswith("#") else f"{entry}\n")  # no comment


class _YoloWriter(LabelWriter):
    def _label_file(self, name: PurePath) -> Path:
        return self.folder / "labels" / name.with_suffix(".txt")

    def _start(self, stack: ExitStack) -> None:
        index = {"train": "images", "names": dict(enumerate(self.classes))}
        text = yaml.safe_dump(index, allow_unicode=True, sort_keys=False)
        _write_new(self.folder / "data.yaml", f"# {MARK}\n{text}")

    def _write(self, name: PurePath, height: int, width: int, objects: Objects) -> None:
        rows = (
            f"{label} {(left + right) / 2 / width:.8f} {(top + bottom) / 2 / height:.8f} "
            f"{(right - left) / width:.8f} {(bottom - top) / height:.8f}\n"
            for label, (left, top, right, bottom) in objects
        )
        _write_new(self._label_file(name), "".join(rows))


_WRITERS = {"coco": _CocoWriter, "voc": _VocWriter, "yolo": _YoloWriter}


@contextmanager
def label_writer(kind: LabelFormat, folder: Path, classes: Sequence[str]) -> Iterator[LabelWriter]:
    """Write a data set that `data.root=folder` reads back. No file that exists is replaced."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        yield _WRITERS[kind](folder, classes, stack)


def _new(path: Path) -> Path:
    if path.exists():
        raise UserError(f"{path} exists, and is kept. Choose another output=FOLDER.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _write_new(path: Path, text: str) -> None:
    write_atomically(_new(path), text.encode(errors="replace"))


def _open_whole(path: Path, stack: ExitStack) -> IO[str]:
    """A file that appears once it is complete."""
    scratch = stack.enter_context(replacing(_new(path)))
    return stack.enter_context(scratch.open("w", encoding="utf-8", errors="replace"))


def _append(stream: IO[str], id_: int, record: dict) -> None:
    stream.write((",\n" if id_ > 1 else "") + json.dumps({"id": id_} | record))


def _add_texts(parent: Element, **texts: object) -> None:
    for tag, text in texts.items():
        SubElement(parent, tag).text = str(text)
