import shutil

import numpy as np
import pytest

from frcnn.data.check import check_dataset
from frcnn.data.dataset import load_dataset
from frcnn.data.tree import stem
from tests.data.folders import messages

# Classes, and the pictures and boxes of each split.
COUNTS = {
    "bccd": (3, {"train": (205, 2805), "val": (87, 1138), "test": (72, 945)}),
    "raccoon": (1, {"train": (160, 173), "test": (40, 44)}),
    "facemask": (3, {"train": (677, 3106), "val": (171, 915)}),
    "coco50": (80, {"val": (50, 382)}),
    "voc109": (20, {"trainval": (109, 286)}),
    "exports/cvat_coco": (20, {"default": (100, 273)}),
    "exports/cvat_yolo": (20, {"train": (100, 273)}),
    "exports/converter_coco": (20, {"v2": (100, 273)}),
    "exports/roboflow_coco": (5, {"train": (650, 3057), "val": (132, 584), "test": (86, 459)}),
}


@pytest.mark.parametrize("name", COUNTS)
def test_counts(real_data, name):
    dataset = load_dataset(real_data / name)
    found = {name: (len(split), len(split.boxes)) for name, split in dataset.splits.items()}
    assert (len(dataset.classes), found) == COUNTS[name]
    assert not messages(check_dataset(dataset).problems, "error")


def test_ignored_regions(real_data):
    assert load_dataset(real_data / "coco50").splits["val"].crowd.sum() == 5
    assert load_dataset(real_data / "voc109").splits["trainval"].difficult.sum() == 38


def test_every_datumaro_layout(real_data):
    folders = list(real_data.glob("exports/datumaro/*/*"))
    assert len(folders) == 13
    for folder in folders:
        dataset = load_dataset(folder)
        assert len(next(iter(dataset.splits.values())).boxes)
        assert not messages(dataset.problems, "error")


@pytest.mark.parametrize("export", ["cvat_coco", "converter_coco", "cvat_yolo"])
def test_exports_agree_with_voc_but_for_one_pixel(real_data, tmp_path, export):
    original = load_dataset(real_data / "voc109").splits["trainval"]
    root = shutil.copytree(
        real_data / "exports" / export, tmp_path / export, copy_function=shutil.copyfile
    )
    if export == "cvat_yolo":  # its boxes need the pictures' sizes
        (root / "obj_train_data").chmod(0o755)
        for file in original.files:
            shutil.copy(file, root / "obj_train_data")
    (split,) = load_dataset(root).splits.values()

    def rows(annotations, image, shift):
        span = annotations.rows(image)
        boxes = (annotations.boxes[span] + [shift, shift, 0, 0]).round(2).tolist()
        return sorted(
            zip(np.array(annotations.classes)[annotations.labels[span]], boxes, strict=True)
        )

    for image, file in enumerate(split.files):
        assert rows(split, image, 0) == rows(original, original.image_ids.index(stem(file)), 1)
