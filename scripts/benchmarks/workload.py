"""The pictures and objects that both sides of a model benchmark are given."""

import itertools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from frcnn.data.images import PICTURE_SUFFIXES, read_image
from frcnn.data.synthetic import Scene, draw_scene
from frcnn.errors import UserError

CLASSES = 90  # the slots of torchvision's COCO models


class Workload(NamedTuple):
    pixels: np.ndarray  # [B, H, W, 3] uint8
    boxes: np.ndarray  # [B, G, 4] float32 xyxy
    labels: np.ndarray  # [B, G] from 0


def workload(folder: Path | None, count: int, size: tuple[int, int], objects: int = 8) -> Workload:
    """The first pictures under `folder`, or generated ones, at this height and width.

    The objects are random boxes: what a step costs depends on their number, not on their truth.
    """
    rng = np.random.default_rng(0)
    if folder is None:
        pictures = [draw_scene(Scene(*size), rng)[0] for _ in range(count)]
    else:
        files = sorted(f for f in folder.rglob("*") if f.suffix.lower() in PICTURE_SUFFIXES)
        if not files:
            raise UserError(f"{folder} holds no pictures.")
        chosen = itertools.islice(itertools.cycle(files), count)
        pictures = [Image.fromarray(read_image(file)).resize(size[::-1]) for file in chosen]
    frame = np.array(size[::-1])
    sides = frame * np.exp(rng.uniform(np.log(0.04), np.log(0.7), (count, objects, 2)))
    corners = rng.uniform(0, frame - sides)
    boxes = np.concatenate([corners, corners + sides], 2).astype(np.float32)
    return Workload(np.stack(pictures), boxes, rng.integers(CLASSES, size=(count, objects)))


def write_split(root: Path, split: str, work: Workload) -> None:
    (root / split).mkdir(parents=True)
    images, objects = [], []
    for image, (pixels, boxes, labels) in enumerate(zip(*work, strict=True)):
        Image.fromarray(pixels).save(root / split / f"{image}.jpg", quality=92)
        size = {"height": pixels.shape[0], "width": pixels.shape[1]}
        images.append({"id": image, "file_name": f"{image}.jpg", **size})
        objects += [
            {"image_id": image, "category_id": label + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for (x1, y1, x2, y2), label in zip(boxes.tolist(), labels.tolist(), strict=True)
        ]
    content = {
        "images": images,
        "annotations": [{"id": number, **item} for number, item in enumerate(objects, 1)],
        "categories": [{"id": number, "name": str(number)} for number in range(1, CLASSES + 1)],
    }
    (root / f"{split}.json").write_text(json.dumps(content))
