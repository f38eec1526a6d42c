from pathlib import Path

import numpy as np
import pytest

from frcnn.data.check import check_dataset
from frcnn.data.dataset import load_dataset
from frcnn.data.writers import MARK, label_writer
from frcnn.errors import UserError
from tests.data.folders import PICTURE, messages, write

CLASSES = ["<script>", "no", "010", "größe", "a: b", "${x}"]
NAMES = ["a.jpg", "a.png", "A.jpg", "sub/a.jpg", "val/b.jpg", "images/a.jpg", "labels/a.jpg"]
NAMES += [
    "classes.jpg",
    "photo 1.jpg",
    "# 2.jpg",
    "x.y.jpg",
    "ü.JPG",
    "sub/c.jpg",
    "c.jpg.png",
    "empty.jpg",
]


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_written_labels_read_back_as_the_same_boxes(tmp_path, kind):
    source = write(tmp_path / "source", dict.fromkeys(NAMES, PICTURE))
    random, expected = np.random.default_rng(0), {}
    with label_writer(kind, tmp_path / "labels", CLASSES) as writer:
        for name in NAMES:
            boxes = np.sort(random.uniform(0, (60, 40), (3, 2, 2)), axis=1).reshape(-1, 4)
            boxes = np.vstack([boxes, [0, 0, 60, 40], [5.2, 5.2, 5.5, 5.5]])[
                : 5 * (name != "empty.jpg")
            ]
            labels = random.integers(0, len(CLASSES), len(boxes))
            writer.add(source / name, name, (40, 60), boxes, labels)
            expected[(source / name).read_bytes()] = boxes, [CLASSES[n] for n in labels]
    for name in NAMES:  # in place, as a picture editor saves
        (source / name).write_bytes(b"changed")

    dataset = load_dataset(tmp_path / "labels")
    (split,) = dataset.splits.values()
    assert len(split) == len(NAMES)
    for image, file in enumerate(split.files):
        boxes, names = expected.pop(Path(file).read_bytes())
        np.testing.assert_allclose(split.boxes[split.rows(image)], boxes, atol=1e-3)
        assert [split.classes[n] for n in split.labels[split.rows(image)]] == names
    assert dataset.problems == [] and not messages(check_dataset(dataset).problems, "error")
    assert any(MARK.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())

    with (
        pytest.raises(UserError, match="is kept"),
        label_writer(kind, tmp_path / "labels", CLASSES),
    ):
        pass
