"""From a results file to scores: all our files and the report, against pycocotools' figures."""

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from scripts.benchmarks.harness import Row, Settings, in_fresh_process

CLASSES = 80
OBJECTS, DETECTIONS = 7, 100  # an image, as in COCO


def run(settings: Settings) -> Iterator[Row]:
    images = 50 if settings.quick else 5000
    with tempfile.TemporaryDirectory() as scratch:
        usual = _write_case(Path(scratch, "usual"), images, OBJECTS)
        ours, peer = (in_fresh_process(partial(job, usual)) for job in (_frcnn, _pycocotools))
        name = f"score {images * DETECTIONS:,} detections"
        yield Row(name, "s", ours.seconds, peer.seconds, "pycocotools")
        yield Row(f"{name}, peak", "MB", ours.megabytes, peer.megabytes, "pycocotools")

        crowded = in_fresh_process(
            partial(_frcnn, _write_case(Path(scratch, "crowded"), images, 10 * OBJECTS))
        )
        yield Row(f"{name}, ten times the objects", "s", crowded.seconds)
        yield Row(f"{name}, ten times the objects, peak", "MB", crowded.megabytes)


def _frcnn(root: Path) -> None:
    from frcnn.cli.main import main

    keys = {"detections": "results.json", "data.root": "data", "output": "output"}
    with redirect_stdout(io.StringIO()):
        assert main(["evaluate", *(f"{key}={root / name}" for key, name in keys.items())]) == 0


def _pycocotools(root: Path) -> None:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with redirect_stdout(io.StringIO()):
        truth = COCO(root / "data" / "val.json")
        evaluation = COCOeval(truth, truth.loadRes(str(root / "results.json")), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    ours = json.loads((root / "output" / "metrics.json").read_bytes())["coco"]
    np.testing.assert_allclose(list(ours.values()), evaluation.stats, rtol=0, atol=1e-9)


def _write_case(root: Path, images: int, objects: int) -> Path:
    """Detections scatter around the objects; the further off, the lower their scores tend to be."""
    random, count = np.random.default_rng(0), images * objects
    sides = np.exp(
        random.uniform(np.log(10), np.log(300), (count, 1)) + random.normal(0, 0.2, (count, 2))
    )
    boxes = np.hstack([random.random((count, 2)) * ((640, 480) - sides).clip(0), sides]).round(2)
    labels = random.zipf(1.3, count) % CLASSES
    image = np.repeat(np.arange(images), DETECTIONS)
    source = image * objects + random.integers(objects, size=len(image))
    error = random.exponential(0.4, len(image))
    shift = random.normal(0, 1, (len(image), 4)) * error[:, None] * np.tile(sides[source], 2)
    found = np.abs(boxes[source] + shift).astype(np.float32)
    named = np.where(
        random.random(len(image)) < 0.5, labels[source], random.integers(CLASSES, size=len(image))
    )
    scores = (random.random(len(image)) * np.exp(-3 * error)).astype(np.float32)

    (root / "data").mkdir(parents=True)
    Image.effect_noise((640, 480), 30).convert("RGB").save(root / "picture.jpg")
    for index in range(images):
        (root / "data" / f"{index}.jpg").hardlink_to(root / "picture.jpg")
    truth = {
        "info": {},
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": 640, "height": 480} for n in range(images)
        ],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(CLASSES)],
        "annotations": _rows(
            id=np.arange(count) + 1,
            image_id=np.arange(count) // objects,
            category_id=labels,
            bbox=boxes,
            area=sides.prod(axis=1),
            iscrowd=(random.random(count) < 0.01).astype(int),
        ),
    }
    (root / "data" / "val.json").write_text(json.dumps(truth))
    results = _rows(image_id=image, category_id=named, bbox=found, score=scores)
    (root / "results.json").write_text(json.dumps(results))
    return root


def _rows(**columns: np.ndarray) -> list[dict[str, object]]:
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in values]
