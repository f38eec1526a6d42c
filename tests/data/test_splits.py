import logging
import shutil

import pytest

from frcnn.config.run import DataConfig
from frcnn.data.dataset import load_dataset
from frcnn.data.splits import HELD_OUT, evaluation_split, fingerprint, subset, training_splits
from frcnn.errors import UserError
from tests.data.folders import PICTURE, ROW, coco, objects, voc, voc_object, write


def coco_set(root, **splits):
    """Each letter of a split's text is a picture."""
    files = {
        f"{name}.json": coco(*(f"{n}.jpg" for n in pictures)) for name, pictures in splits.items()
    }
    return load_dataset(write(root, files))


def letters(split):
    return split and "".join(sorted(file[-5] for file in split.files))


def chosen(dataset, fallback=False, **keys):
    return tuple(map(letters, training_splits(dataset, DataConfig(**keys), fallback)))


@pytest.fixture
def devkit(tmp_path):
    lists = {
        2007: {"train": "a", "val": "b", "trainval": "ab", "test": "c"},
        2012: {"train": "d", "val": "e"},
    }
    for year, splits in lists.items():
        for split, names in splits.items():
            write(tmp_path / f"VOC{year}", {f"Annotations/{name}.xml": voc() for name in names})
            write(tmp_path / f"VOC{year}", {f"ImageSets/Main/{split}.txt": "\n".join(names)})
    return load_dataset(tmp_path)


def test_years_and_joined_names(devkit):
    assert list(devkit.splits) == ["train", "val", "test"]
    assert chosen(devkit) == ("ad", "be")
    assert chosen(devkit, train="2007_trainval+2012_trainval", val="2007_test") == ("abde", "c")
    assert chosen(devkit, train="trainval", val="test") == ("abde", "c")
    assert chosen(devkit, train="train+2007_train", val="Valid") == ("ad", "be")


def test_a_typed_name_must_exist_and_a_recipes_need_not(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    dataset = coco_set(tmp_path, train="ab", valid="c", test="d")
    recipe = {"train": "2007_trainval", "val": "2007_test", "holdout": 0}
    assert chosen(dataset, fallback=True, **recipe) == ("ab", "c")
    assert "no split 2007_trainval" in caplog.text
    assert chosen(dataset, train="train2017", val="val2017") == ("ab", "c")
    with pytest.raises(UserError, match="data.val=2007_test: .*train, val, test"):
        chosen(dataset, fallback={"train"}, **recipe)


def test_two_candidates_are_both_named(tmp_path):
    dataset = coco_set(tmp_path, train2014="a", train2017="b", val2017="c")
    with pytest.raises(UserError, match="train2014 or train2017"):
        chosen(dataset)
    with pytest.raises(UserError, match="no such split"):
        chosen(dataset, train="train2017", val="val2014")
    assert chosen(dataset, train="train2017") == ("b", "c")


@pytest.mark.parametrize(
    "splits",
    [
        {"val": "abc"},
        {"test": "abc"},
        {"train": "abc", "test": "d"},
        {"train": "abc", "val": "abc"},
    ],
)
def test_without_a_validation_split_a_share_is_held_out(tmp_path, splits):
    dataset = coco_set(tmp_path, **splits)
    train, val = chosen(dataset)
    assert train and val and sorted(train + val) == list("abc")
    assert chosen(dataset, holdout=0) == ("abc", None)
    assert letters(evaluation_split(dataset, None, DataConfig(), held_out=0.1)) == val


def test_the_held_out_share_depends_on_names_alone(tmp_path):
    names = [f"{n}_png.rf.{copy}" for n in range(500) for copy in "xy"]
    _, first = training_splits(coco_set(tmp_path / "a", all=names), DataConfig())
    _, second = training_splits(coco_set(tmp_path / "b", all=["new", *names[::-1]]), DataConfig())
    held, later = ({file.rpartition("/")[2] for file in val.files} for val in (first, second))
    assert first.name == HELD_OUT and 70 < len(held) < 130
    assert held == later - {"new.jpg"}
    assert held == {name.replace(".rf.x", ".rf.y") for name in held} | {
        n.replace(".rf.y", ".rf.x") for n in held
    }


def test_one_picture_trains_without_validation(tmp_path):
    assert chosen(coco_set(tmp_path, train="a")) == ("a", None)


def test_training_and_validation_overlap_only_when_both_are_named(tmp_path, caplog):
    dataset = coco_set(tmp_path, train="abc", val="cd")
    assert chosen(dataset) == ("ab", "cd")
    assert chosen(dataset, train="train") == ("abc", "d")
    assert chosen(dataset, train="train", val="val") == ("abc", "cd")
    assert "scores will be too high" in caplog.text


def test_what_is_scored(tmp_path):
    dataset = coco_set(tmp_path / "a", train="a", val="b", test="c")
    assert letters(evaluation_split(dataset, None, DataConfig())) == "b"
    assert letters(evaluation_split(dataset, "test", DataConfig(), held_out=0.1)) == "c"
    assert letters(evaluation_split(coco_set(tmp_path / "b", x="ab"), None, DataConfig())) == "ab"
    with pytest.raises(UserError, match="set split to one of train, test"):
        evaluation_split(coco_set(tmp_path / "c", train="a", test="b"), None, DataConfig())


def test_errors_stop_only_the_splits_that_have_them(tmp_path):
    bad = voc(voc_object(box=(9, 9, 2, 2)))
    dataset = load_dataset(
        write(tmp_path, {"train/a.xml": voc(), "val/b.xml": voc(), "test/c.xml": bad})
    )
    assert chosen(dataset) == ("a", "b")
    with pytest.raises(UserError, match="c.xml"):
        evaluation_split(dataset, "test", DataConfig())


def test_yolo_labels_are_not_scored_without_sizes(tmp_path):
    with pytest.raises(UserError, match="need its size"):
        evaluation_split(load_dataset(write(tmp_path, {"a.txt": ROW})), None, DataConfig())


def test_subset_and_fingerprint(tmp_path):
    files = {"a.xml": voc(), "b.xml": voc(" "), "c.xml": voc(voc_object("dog"), voc_object("owl"))}
    split = load_dataset(write(tmp_path / "here", files)).splits["train"]
    part = subset(split, [2, 1, 0])
    assert (part.image_ids, part.offsets.tolist()) == (("c", "b", "a"), [0, 2, 2, 3])
    assert [name for name, *_ in objects(part)] == ["dog", "owl", "cat"]
    assert len(subset(split, [])) == 0

    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    assert fingerprint(load_dataset(moved).splits["train"]) == fingerprint(split)
    write(moved, {"a.xml": voc(voc_object(box=(16, 11, 45, 31)))})
    assert fingerprint(load_dataset(moved).splits["train"]) != fingerprint(split)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.xml": voc(), "ImageSets/Main/train.txt": "", "ImageSets/Main/test.txt": "a"},
            "train has no pictures",
        ),
        ({"data.yaml": "train: gone\ntest: .\nnames: [cat]", "a.txt": ROW}, "gone as its train"),
    ],
)
def test_without_training_pictures_a_test_split_is_scored_but_not_learnt(tmp_path, files, message):
    dataset = load_dataset(write(tmp_path, files | {"a.jpg": PICTURE}))
    assert len(evaluation_split(dataset, "test", DataConfig()).boxes) == 1
    with pytest.raises(UserError, match=message):
        training_splits(dataset, DataConfig())
