import os

import pytest

from frcnn.data.dataset import load_dataset
from frcnn.errors import UserError
from tests.data.folders import PICTURE, ROW, coco, messages, objects, pictures_by_split, voc, write

STRAY = {
    ".DS_Store": "x",
    "._a.xml": b"\0\5",
    "__MACOSX/a.xml": voc(),
    "runs/metrics.json": {"images": 2},
}

# The label files of each layout, and the pictures that each split must then have.
LAYOUTS = {
    "voc": (
        {
            "V/Annotations/a.xml": voc(),
            "V/Annotations/b.xml": voc(),
            "V/SegmentationClass/a.png": PICTURE,
            "V/ImageSets/Main/train.txt": "a",
            "V/ImageSets/Main/val.txt": "b",
            "V/ImageSets/Main/trainval.txt": "a\nb",
            "V/ImageSets/Main/train_train.txt": "a  1",
            "V/ImageSets/Main/train_val.txt": "b -1",
            "V/ImageSets/Segmentation/test.txt": "a",
        },
        {"train": ["V/JPEGImages/a.jpg"], "val": ["V/JPEGImages/b.jpg"]},
    ),
    "vocdevkit": (
        {f"VOC{year}/Annotations/a.xml": voc() for year in (2007, 2012)}
        | {f"VOC{year}/ImageSets/Main/train.txt": "a" for year in (2007, 2012)},
        {"train": ["VOC2007/JPEGImages/a.jpg", "VOC2012/JPEGImages/a.jpg"]},
    ),
    "voc, any folder names": (
        {"boxes/x/a.xml": voc(), "boxes/y/a.xml": voc()},
        {"train": ["photos/x/a.jpg", "photos/y/a.PNG"]},
    ),
    "labelimg voc": (
        {"a.xml": voc(filename="old name.jpg"), "classes.txt": "cat"},
        {"train": ["a.jpg"]},
    ),
    "voc, named by filename only": (
        {"xml/1.xml": voc(filename="C:\\x\\a.jpg")},
        {"train": ["a.jpg"]},
    ),
    "roboflow voc": (
        {"train/a.xml": voc(), "valid/a.xml": voc(), "README.roboflow.txt": "hello"},
        {"train": ["train/a.jpg"], "val": ["valid/a.jpg"]},
    ),
    "voc, below a folder with a split's word": (
        {"training data/train/a.xml": voc(), "training data/valid/a.xml": voc()},
        {"train": ["training data/train/a.jpg"], "val": ["training data/valid/a.jpg"]},
    ),
    "voc, pictures split by folder": (
        {"annotations/a.xml": voc(), "annotations/b.xml": voc()},
        {"train": ["images/train/a.jpg"], "test": ["images/test/b.jpg"]},
    ),
    "voc, lists of pairs": (
        {
            "Annotations/a.xml": voc(),
            "Annotations/b.xml": voc(),
            "lists/train_list.txt": "JPEGImages/a.jpg Annotations/a.xml",
            "lists/test_list.txt": "JPEGImages/b.jpg Annotations/b.xml",
        },
        {"train": ["JPEGImages/a.jpg"], "test": ["JPEGImages/b.jpg"]},
    ),
    "coco, bare names in sub-folders": (
        {"train.json": coco("a.jpg", "b.jpg")},
        {"train": ["images/day/a.jpg", "images/night/b.jpg"]},
    ),
    "cvat voc": (
        {
            "Annotations/x/a.xml": voc(),
            "ImageSets/Main/default.txt": "x/a",
            "labelmap.txt": "cat:1,2,3::",
        },
        {"default": ["JPEGImages/x/a.jpg"]},
    ),
    "vott": (
        {
            "Annotations/a 1.xml": voc(),
            "Annotations/b.xml": voc(),
            "ImageSets/Main/cat_train.txt": "a 1.jpg 1",
            "ImageSets/Main/big_dog_train.txt": "a 1.jpg -1",
            "ImageSets/Main/cat_val.txt": "b.jpg 1",
        },
        {"train": ["JPEGImages/a 1.jpg"], "val": ["JPEGImages/b.jpg"]},
    ),
    "vott with no split": (
        {
            "Annotations/a.xml": voc(),
            "ImageSets/Main/cat.txt": "a.jpg 1",
            "ImageSets/Main/dog.txt": "a.jpg -1",
        },
        {"train": ["JPEGImages/a.jpg"]},
    ),
    "coco": (
        {
            f"annotations/{task}_{split}2017.json": coco("a.jpg")
            for task in ("instances", "captions", "person_keypoints")
            for split in ("train", "val")
        },
        {"train": ["train2017/a.jpg"], "val": ["val2017/a.jpg"]},
    ),
    "coco, one folder of pictures": (
        {"train.json": coco("a.jpg"), "validation.json": coco("b.jpg")},
        {"train": ["images/a.jpg"], "val": ["images/b.jpg"]},
    ),
    "roboflow coco": (
        {f"{split}/_annotations.coco.json": coco("a.jpg") for split in ("train", "valid")},
        {"train": ["train/a.jpg"], "val": ["valid/a.jpg"]},
    ),
    "cvat coco": (
        {"annotations/instances_default.json": coco("x/a.jpg", "y/a.jpg")},
        {"default": ["images/default/x/a.jpg", "images/default/y/a.jpg"]},
    ),
    "label studio coco": (
        {"result.json": coco("images\\a.jpg", "../../media/upload/1/images/B.JPG")},
        {"result": ["images/a.jpg", "images/b.jpg"]},
    ),
    "coco from another computer": (
        {"labels.json": coco("C:\\Users\\x\\a.jpg", "/home/x/b.jpg")},
        {"labels": ["data/a.jpg", "data/b.jpg"]},
    ),
    "ultralytics": (
        {
            "set.yaml": "path: /content/set\ntrain: images/train\nval: [images/val]\ntest:\n"
            "names:\n  0: cat",
            "labels/train/a.txt": ROW,
            "labels/val/a.txt": ROW,
        },
        {"train": ["images/train/a.jpg"], "val": ["images/val/a.jpg"]},
    ),
    "roboflow yolo": (
        {
            "data.yaml": "train: ../train/images\nval: ../valid/images\nnc: 1\nnames: ['cat']",
            "train/labels/a.txt": ROW,
            "valid/labels/a.txt": ROW,
        },
        {"train": ["train/images/a.jpg"], "val": ["valid/images/a.jpg"]},
    ),
    "cvat ultralytics": (
        {
            "data.yaml": "path: .\nTrain: Train.txt\nnames: {0: cat}",
            "Train.txt": "data/images/Train/a.jpg",
            "labels/Train/a.txt": ROW,
        },
        {"train": ["images/Train/a.jpg"]},
    ),
    "darknet": (
        {
            "obj.data": "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\nbackup = b/",
            "obj.names": "cat",
            "train.txt": "data/obj_train_data/a.jpg",
            "obj_train_data/a.txt": ROW,
        },
        {"train": ["obj_train_data/a.jpg"]},
    ),
    "label studio yolo": (
        {
            "classes.txt": "cat",
            "notes.json": {"categories": [{"id": 0, "name": "cat"}]},
            "labels/a.txt": ROW,
        },
        {"train": ["images/a.jpg"]},
    ),
    "labelimg yolo": (
        {"classes.txt": "cat", "license_plate.txt": ROW, "notes.txt": ROW},
        {"train": ["license_plate.jpg", "notes.jpg"]},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_found_without_settings(tmp_path, name):
    labels, expected = LAYOUTS[name]
    pictures = {file: PICTURE for files in expected.values() for file in files}
    dataset = load_dataset(write(tmp_path, labels | pictures | STRAY))
    assert pictures_by_split(dataset, tmp_path) == expected
    assert dataset.problems == []
    for split in dataset.splits.values():
        assert objects(split) == [("cat", 15, 10, 45, 30)] * len(split)
        assert len(set(split.image_ids)) == len(split)


@pytest.mark.parametrize("name", LAYOUTS)
def test_labels_alone_are_read(tmp_path, name):
    labels, expected = LAYOUTS[name]
    labels = {file: content for file, content in labels.items() if content is not PICTURE}
    dataset = load_dataset(write(tmp_path, labels))
    assert dataset.classes == ("cat",)
    assert sum(len(s.boxes) for s in dataset.splits.values()) == sum(map(len, expected.values()))


@pytest.mark.parametrize(
    ("name", "root", "splits"),
    [
        ("coco", "annotations/instances_val2017.json", ["val"]),
        ("coco", "annotations", ["train", "val"]),
        ("roboflow coco", "valid", ["val"]),
        ("roboflow coco", "valid/_annotations.coco.json", ["val"]),
        ("roboflow yolo", "data.yaml", ["train", "val"]),
        ("voc", "V/Annotations", ["train", "val"]),
    ],
)
def test_the_root_may_be_a_file_or_the_folder_of_labels(tmp_path, name, root, splits):
    labels, expected = LAYOUTS[name]
    write(tmp_path, labels | {file: PICTURE for files in expected.values() for file in files})
    found = pictures_by_split(load_dataset(tmp_path / root), tmp_path)
    assert found == {split: expected[split] for split in splits}


@pytest.mark.parametrize(
    ("files", "both"),
    [
        ({"a.jpg": PICTURE, "x/a.xml": voc(), "b.json": coco("a.jpg")}, ["VOC", "b.json"]),
        ({"Annotations/a.xml": voc(), "labels/a.txt": ROW}, ["VOC", "YOLO"]),
        ({"x/a.xml": voc(), "day/a.jpg": PICTURE, "night/a.jpg": PICTURE}, ["day", "night"]),
        ({"a.json": coco("a.jpg"), "day/a.jpg": PICTURE, "night/a.jpg": PICTURE}, ["day", "night"]),
        ({"a.xml": voc(), "a.jpg": PICTURE, "a.png": PICTURE}, ["a.jpg", "a.png"]),
        ({"a.txt": ROW, "x.yaml": "names: [a]", "y.yaml": "names: [b]"}, ["x.yaml", "y.yaml"]),
        ({"a.txt": ROW, "classes.txt": "a", "obj.names": "b"}, ["classes.txt", "obj.names"]),
    ],
)
def test_two_readings_are_both_named(tmp_path, files, both):
    with pytest.raises(UserError) as caught:
        dataset = load_dataset(write(tmp_path, files))
        dataset.select(dataset.split_names[0])
    assert all(word in str(caught.value) for word in both)


@pytest.mark.parametrize("folders", [("Annotations", "images"), ("boxes", "photos")])
def test_a_label_never_takes_the_picture_of_another_split(tmp_path, folders):
    labels, pictures = folders
    files = {f"{labels}/{name}.xml": voc() for name in ("train/a", "train/b", "val/c")}
    files |= {f"{pictures}/{name}.jpg": PICTURE for name in ("train/b", "val/a", "val/c")}
    dataset = load_dataset(write(tmp_path, files))
    assert [split.image_ids for split in dataset.splits.values()] == [("b",), ("c",)]
    assert "train/a.xml: has no picture" in messages(dataset.problems, "warning")


def test_linked_pictures_keep_their_labels_and_loops_end(tmp_path):
    write(tmp_path, {"store/train/a.jpg": PICTURE, "set/labels/train/a.txt": ROW})
    write(tmp_path, {"set/data.yaml": "train: images/train\nnames: [cat]"})
    os.symlink(tmp_path / "store", tmp_path / "set/images")
    os.symlink(tmp_path, tmp_path / "set/up")
    dataset = load_dataset(tmp_path / "set")
    assert objects(dataset.splits["train"]) == [("cat", 15, 10, 45, 30)]
    assert dataset.problems == []


def test_an_index_may_lie_apart_from_its_data(tmp_path):
    write(tmp_path, {"data/images/a.jpg": PICTURE, "data/labels/a.txt": ROW})
    write(tmp_path, {"cfg/set.yaml": "path: ../data\ntrain: images\nnames: [cat]"})
    for root in ("cfg", "cfg/set.yaml"):
        assert objects(load_dataset(tmp_path / root).splits["train"]) == [("cat", 15, 10, 45, 30)]


def test_a_folder_without_labels_says_so(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        load_dataset(tmp_path / "absent")
    with pytest.raises(UserError, match="holds no labels"):
        load_dataset(write(tmp_path, {"a.jpg": PICTURE, "notes.txt": "to do"}))


def test_large_splits_are_read_only_when_wanted(tmp_path, monkeypatch):
    train = coco("a.jpg", categories=[(1, "cat"), (2, "dog")])
    write(tmp_path, {"train.json": train, "val.json": coco("b.jpg")})
    assert load_dataset(tmp_path, splits=["val"]).classes == ("cat", "dog")
    monkeypatch.setattr("frcnn.data.coco._LARGE", 0)
    dataset = load_dataset(tmp_path, splits=["val"])
    assert (list(dataset.splits), dataset.split_names) == (["val"], ["train", "val"])
    assert list(load_dataset(tmp_path, splits=["absent"]).splits) == ["train", "val"]


def test_a_missing_picture_is_not_replaced_by_a_namesake(tmp_path):
    pictures = dict.fromkeys(["images/a.jpg", "images/b.jpg", "previews/c.jpg"], PICTURE)
    dataset = load_dataset(write(tmp_path, {"a.json": coco("a.jpg", "b.jpg", "c.jpg")} | pictures))
    assert pictures_by_split(dataset, tmp_path)["a"][2] == "images/c.jpg"


def test_corrected_labels_take_effect_at_once(tmp_path):
    for name in ("cat", "dog"):
        write(tmp_path, {"a.json": coco("a.jpg", categories=[(1, name)])})
        os.utime(tmp_path / "a.json", (0, 0))
        assert load_dataset(tmp_path).classes == (name,)
    assert os.listdir(tmp_path) == ["a.json"]
