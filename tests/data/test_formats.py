import json
import random

import numpy as np
import pytest
from pycocotools.coco import COCO

from frcnn.data import box_checks, coco_file
from frcnn.data.dataset import load_dataset
from frcnn.errors import UserError
from tests.data.folders import PICTURE, ROW, coco, messages, objects, voc, voc_object, write

CAT = ("cat", 15, 10, 45, 30)


def read(root, files):
    dataset = load_dataset(write(root, files))
    return dataset.select(dataset.split_names[0])


def yolo(rows, names="[cat]"):
    return {"data.yaml": f"train: .\nnames: {names}\n", "a.txt": rows, "a.jpg": PICTURE}


def coco_with(**changes):
    labels = coco("a.jpg")
    labels["annotations"][0] |= changes
    return {"a.json": labels}


def test_voc_as_tools_write_it(tmp_path):
    part = voc_object("ear", (1, 1, 2, 2)).replace("object>", "part>")
    shuffled = (
        "<Object><BndBox><ymax>30</ymax><xmax> 45.5 </xmax><ymin>1.1e1</ymin><xmin>16,5</xmin>"
        "</BndBox><difficult>True</difficult><name>\n dog </name></Object>"
    )
    labels = voc(
        voc_object(extra=part + "<difficult/>"), shuffled, voc_object(box=(0, 1, 1, 1)), size=None
    )
    split = read(tmp_path, {"a.xml": labels})
    assert objects(split) == [CAT, ("dog", 15.5, 10, 45.5, 30), ("cat", 0, 0, 1, 1)]
    assert split.difficult.tolist() == [False, True, False]
    assert split.classes == ("cat", "dog")


def test_invisible_differences_make_no_second_class(tmp_path):
    names = ["caf\u00e9 cup", "cafe\u0301 cup", "caf\u00e9\u00a0cup "]
    assert read(tmp_path, {"a.xml": voc(*map(voc_object, names))}).classes == (names[0],)


def test_coco_with_any_ids_and_few_keys(tmp_path):
    labels = {
        "images": [
            {"id": 0, "file_name": "a.jpg"},
            {"id": 2**40, "file_name": "b.jpg", "width": "60", "height": "40.0"},
            {"id": "x", "file_name": "c.jpg", "width": None},
            {"id": 0, "file_name": "a.jpg"},
        ],
        "annotations": [
            {"id": 0, "image_id": "x", "category_id": 0, "bbox": [1, 2, 3, 4], "iscrowd": "1"},
            {"id": 0, "image_id": "0", "category_id": "90", "bbox": ["15", "10", " 30", "2e1"]},
            {
                "image_id": 2**40,
                "category_id": 90.0,
                "bbox": [0, 0, 2, 2],
                "area": "3",
                "iscrowd": "False",
            },
        ],
        "categories": [{"id": 90, "name": "cat"}, {"id": 0, "name": "dog"}],
    }
    split = read(tmp_path, {"a.json": labels})
    assert (split.image_ids, split.class_ids) == ((0, 2**40, "x"), (0, 90))
    assert objects(split) == [CAT, ("cat", 0, 0, 2, 2), ("dog", 1, 2, 4, 6)]
    assert split.areas.tolist() == [600, 3, 12]
    assert split.crowd.tolist() == [False, False, True]
    assert split.sizes.tolist() == [[0, 0], [40, 60], [0, 0]]


@pytest.mark.parametrize("area", [None, "", -1, float("nan")])
def test_an_area_that_says_nothing_is_the_boxs(tmp_path, area):
    assert read(tmp_path, coco_with(area=area)).areas.tolist() == [600]


def test_coco_dummies_go_and_equal_names_merge(tmp_path):
    labels = coco("a.jpg", "b.jpg", categories=[(1, "cat"), (0, "pets"), (2, "cat"), (3, "dog")])
    labels["categories"][0]["supercategory"] = "pets"
    labels["annotations"][1]["category_id"] = 2
    dataset = load_dataset(write(tmp_path, {"a.json": labels}))
    assert dataset.classes == ("cat", "dog")
    assert objects(dataset.splits["a"]) == [CAT, CAT]
    assert dataset.labels_by_id(dataset.splits["a"]) == {1: 0, 2: 0, 3: 1}


def test_coco_splits_are_joined_by_name_and_keep_their_ids(tmp_path):
    train = coco("a.jpg", categories=[(2, "cat"), (1, "dog"), (3, "owl")])
    val = coco("b.jpg", categories=[(1, "cat"), (3, "dog")])
    dataset = load_dataset(write(tmp_path, {"train.json": train, "val.json": val}))
    assert dataset.classes == ("dog", "cat", "owl")
    assert [objects(split) for split in dataset.splits.values()] == [[CAT], [CAT]]
    assert [split.class_ids for split in dataset.splits.values()] == [(1, 2, 3), (3, 1, 4)]


@pytest.mark.parametrize("seed", range(10))
def test_coco_equals_pycocotools(tmp_path, seed):
    draw = random.Random(seed)
    images, classes = draw.sample(range(2**33), 6), draw.sample(range(99), 4)
    labels = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "height": 9, "width": 9} for n in images],
        "categories": [{"id": n, "name": f"c{n}"} for n in classes],
        "annotations": [
            {
                "id": n,
                "image_id": draw.choice(images),
                "category_id": draw.choice(classes),
                "bbox": [draw.uniform(0, 50) for _ in range(4)],
                "area": draw.random(),
                "iscrowd": draw.randrange(2),
            }
            for n in range(draw.randrange(30))
        ],
    }
    split, oracle = read(tmp_path, {"a.json": labels}), COCO(tmp_path / "a.json")
    assert split.class_ids == tuple(sorted(oracle.getCatIds()))
    for image, id_ in enumerate(split.image_ids):
        rows, theirs = split.rows(image), oracle.imgToAnns[id_]
        assert [split.class_ids[n] for n in split.labels[rows]] == [
            a["category_id"] for a in theirs
        ]
        assert split.areas[rows].tolist() == [a["area"] for a in theirs]
        assert split.crowd[rows].tolist() == [a["iscrowd"] for a in theirs]
        corners = [[x, y, x + w, y + h] for x, y, w, h in (a["bbox"] for a in theirs)]
        assert split.boxes[rows].tolist() == corners


@pytest.mark.parametrize("names", ["[no, 010, 1e3]", "\n  2: 1e3\n  0: no\n  1: 010", "names.list"])
def test_yolo_names_stay_as_typed(tmp_path, names):
    split = read(tmp_path, yolo(ROW, names) | {"names.list": "no\n010\n1e3"})
    assert (split.classes, split.class_ids) == (("no", "010", "1e3"), (0, 1, 2))


@pytest.mark.parametrize(
    "row",
    [
        "0 0.25 0.25 0.75 0.5 0.5 0.75",
        "\t0.0  .5\t5e-1 +0.5 0.50 # checked",
        "0 0,5 0,5 0,5 0,500",
        "0,0.5,0.5,0.5,0.5",
        "0, 0.5, 0.5, 0.5, 0.5",
    ],
)
def test_yolo_rows(tmp_path, row):
    assert objects(read(tmp_path, yolo(row))) == [CAT]


def test_a_yolo_index_copied_from_a_web_page(tmp_path):
    index = "train:\u00a0.\nnames:\n\u00a0\u00a00:\u00a0cat"
    assert objects(read(tmp_path, yolo(ROW) | {"data.yaml": index})) == [CAT]


def test_yolo_keypoints_are_not_a_polygon(tmp_path):
    files = yolo("0 0.5 0.5 0.5 0.5 0.1 0.1", "[cat]\nkpt_shape: [1, 2]")
    assert objects(read(tmp_path, files)) == [CAT]


def test_a_yolo_picture_without_labels_is_background(tmp_path):
    dataset = load_dataset(write(tmp_path, yolo(ROW) | {"b.jpg": PICTURE}))
    assert dataset.splits["train"].offsets.tolist() == [0, 1, 1]
    assert "b.jpg: has no label file" in messages(dataset.problems, "warning")


ENTITIES = '<!DOCTYPE a [<!ENTITY x "cat">]>' + voc(voc_object("&x;"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xml": voc(voc_object(box=(5, 1, 4, 9)))}, "a.xml: .*inverted"),
        ({"a.xml": voc(voc_object(box=(1, 1, "nan", 9)))}, "a.xml: .*not finite"),
        ({"a.xml": voc(voc_object(box=(1, 1, "1,234", 9)))}, "a.xml: object 1: the comma"),
        ({"a.xml": voc(voc_object(box=(1, 1, "", 9)))}, "no <xmax>"),
        ({"a.xml": voc(voc_object(name=""))}, "no <name>"),
        ({"a.xml": voc(), "b.xml": voc(voc_object(box=(0.1, 0.2, 0.5, 1)))}, "b.xml: .*normalised"),
        ({"a.xml": voc()[:-9]}, "a.xml: is not valid XML"),
        ({"a.xml": ENTITIES}, "never expanded"),
        ({"a.xml": ENTITIES.encode("utf-16")}, "never expanded"),
        ({"a.xml": voc("<a>" * 200 + "</a>" * 200)}, "nested deeper"),
        (coco_with(bbox=[5, 5, -1, 5]), "a.json: a.jpg .*inverted"),
        (coco_with(bbox=[5, 5, float("nan"), 5]), "a.json: a.jpg .*not finite"),
        (coco_with(bbox=[0.6, 0.6, 0.7, 0.7]), "normalised"),
        (coco_with(bbox=[1, 2, 3]), r"annotations\[0\].*bbox"),
        (coco_with(image_id=9), "no image has the id 9"),
        (coco_with(category_id=9), "no category has the id 9"),
        (
            {"a.json": coco("a.jpg") | {"images": [{"id": 1, "file_name": n} for n in "ab"]}},
            "share the id 1",
        ),
        ({"a.json": coco("a.jpg", categories=[(1, "a"), (1, "b")])}, "share the id 1"),
        ({"instances.json": '{"info":' + "[" * 500_000}, "nested too deeply"),
        ({"annotations/val.json": ""}, "val.json: is not valid JSON"),
        (yolo(ROW + "\n1 0.5 0.5 0.5 0.5"), "a.txt: line 3: the class id 1 is past"),
        (yolo("0 30 20 30 20"), "a.txt: line 1: .*not pixels"),
        (yolo("0 0.5 0.5 nan 0.5"), "a.txt: line 1: .*finite"),
        (yolo("0 0.5 0.5 0.5 0.5 0.9"), "not 6 numbers"),
        (yolo("0 0.5 0.5 -0.5 0.5"), "inverted"),
        (yolo(ROW, "[cat]\nnc: 2"), "nc: 2, but 1 name"),
        (yolo(ROW, "[cat"), "data.yaml: is not valid YAML"),
        (yolo(ROW, "[" * 5000), "nested too deeply"),
        ({"a.txt": ROW, "classes.txt": "größe".encode("cp1252")}, "classes.txt: line 1 .*UTF-8"),
    ],
)
def test_a_fault_is_an_error_that_names_the_file(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, files)


def test_limits_are_refusals(tmp_path, monkeypatch):
    monkeypatch.setattr(box_checks, "MAX_OBJECTS", 1)
    with pytest.raises(UserError, match="limit of 1 objects"):
        read(tmp_path / "a", yolo(ROW * 2))
    monkeypatch.setattr(coco_file, "MAX_JSON_BYTES", 10)
    with pytest.raises(UserError, match="a.json: is over the limit"):
        read(tmp_path / "b", coco_with())


def test_thousands_of_objects_are_all_kept(tmp_path):
    assert np.diff(read(tmp_path, yolo(ROW * 5000)).offsets).tolist() == [5000]


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "spaces": lambda text: "\n" + text.replace("\n", " \t\n\n"),
}
TEXTS = {
    "voc": {"x/é.xml": voc(voc_object("größe")), "ImageSets/Main/train.txt": "E\u0301\n"},
    "coco": {
        "a.json": json.dumps(
            coco("E\u0301.JPG", categories=[(1, "größe")]), indent=1, ensure_ascii=False
        )
    },
    "yolo": {
        "data.yaml": "Train: train.txt\nNames:\n- größe\n",
        "train.txt": ".\\X\\É.JPG\n",
        "x/é.TXT": ROW,
    },
    "classes": {"classes.txt": "größe\n", "x/é.txt": ROW},
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("kind", TEXTS)
def test_files_as_people_save_them(tmp_path, kind, saved):
    files = {name: SAVED[saved](text) for name, text in TEXTS[kind].items()}
    split = read(tmp_path, files | {"x/é.jpg": PICTURE})
    assert objects(split) == [("größe", *CAT[1:])]
    assert split.files == (str(tmp_path / "x/é.jpg"),)
