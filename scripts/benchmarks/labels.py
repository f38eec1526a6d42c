"""Loading a COCO file of train2017's size, against `pycocotools.COCO`."""

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

from scripts.benchmarks.harness import Row, Settings, in_fresh_process

IMAGES, OBJECTS, CLASSES = 118_000, 860_000, 80
CORNERS = 25  # of a polygon, on average; this makes the file about 450 MB


def run(settings: Settings) -> Iterator[Row]:
    images, objects = (n // 100 if settings.quick else n for n in (IMAGES, OBJECTS))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "annotations", "instances_train2017.json")
        path.parent.mkdir()
        _write_labels(path, images, objects)
        name = f"load {objects:,} objects ({path.stat().st_size / 1e6:.0f} MB)"
        ours, peer = (in_fresh_process(partial(job, path, objects)) for job in (_ours, _peer))
        yield Row(name, "s", ours.seconds, peer.seconds, "pycocotools")
        yield Row(f"{name}, peak", "MB", ours.megabytes, peer.megabytes, "pycocotools")

        _write_labels(path, images // 10, objects // 10)
        tenth = in_fresh_process(partial(_ours, path, objects // 10))
        yield Row("load a tenth of that", "s", tenth.seconds)
        yield Row("load a tenth of that, peak", "MB", tenth.megabytes)


def _ours(path: Path, objects: int) -> None:
    from frcnn.data.dataset import load_dataset

    assert len(load_dataset(path.parents[1]).select("train").boxes) == objects


def _peer(path: Path, objects: int) -> None:
    from pycocotools.coco import COCO

    with redirect_stdout(io.StringIO()):
        assert len(COCO(path).anns) == objects


def _write_labels(path: Path, images: int, objects: int) -> None:
    """As in the real file, ids have gaps and the objects are in no order."""
    random = np.random.default_rng(0)
    ids = random.choice(5 * images, images, replace=False)
    polygons = [
        random.uniform(0, 480, (1, 2 * corners)).round(2).tolist()
        for corners in random.integers(3, 2 * CORNERS - 2, 1000)
    ]
    outlines = [json.dumps(polygon) for polygon in polygons]
    boxes = random.uniform(2, 240, (objects, 4)).round(2).tolist()
    owners = random.choice(ids, objects).tolist()
    head = {
        "categories": [{"id": n, "name": f"class {n}"} for n in range(CLASSES)],
        "images": [
            {"license": 1, "file_name": f"{n:012}.jpg", "height": 480, "width": 640, "id": n}
            for n in ids.tolist()
        ],
    }
    with path.open("w") as file:
        file.write(json.dumps(head)[:-1] + ', "annotations": [')
        file.writelines(
            f'{"," if n else ""}{{"segmentation": {outlines[n % len(outlines)]}, '
            f'"area": {box[2] * box[3] * 0.7}, "iscrowd": 0, "image_id": {owner}, '
            f'"bbox": {box}, "category_id": {n % CLASSES}, "id": {n + 1}}}'
            for n, (box, owner) in enumerate(zip(boxes, owners, strict=True))
        )
        file.write("]}")
