import pytest
from PIL import Image

from frcnn.config.run import DataConfig
from frcnn.data.check import check_dataset, require_usable
from frcnn.data.dataset import load_dataset
from frcnn.errors import UserError
from tests.data.folders import PICTURE, ROW, coco, messages, picture_bytes, voc, voc_object, write


def usable(root, files, **options):
    dataset = load_dataset(write(root, files))
    return require_usable(dataset, *dataset.splits.values(), **options)


def test_training_skips_bad_pictures_with_a_count_and_scoring_refuses(tmp_path, caplog):
    files = {"train.json": coco(*(f"{n}.jpg" for n in "abcd")), "a.jpg": PICTURE, "b.jpg": PICTURE}
    files["c.jpg"] = picture_bytes(0)[:-200]
    (train,) = usable(tmp_path, files, skip_unreadable=True)
    assert train.image_ids == (1, 2)
    assert all(word in caplog.text for word in ("2 unreadable pictures", "c.jpg", "d.jpg"))
    with pytest.raises(UserError, match=r"(?s)c\.jpg.*d\.jpg"):
        usable(tmp_path, files)
    with pytest.raises(UserError, match="e.jpg: the picture is missing"):
        usable(tmp_path, {"val.json": coco("e.jpg")}, skip_unreadable=True)


def test_training_needs_pictures_and_objects(tmp_path):
    with pytest.raises(UserError, match="missing"):
        usable(tmp_path / "a", {"a.xml": voc()}, skip_unreadable=True)
    with pytest.raises(UserError, match="no objects to learn"):
        usable(tmp_path / "b", {"a.xml": voc(" "), "a.jpg": PICTURE}, skip_unreadable=True)


@pytest.mark.parametrize("declared", [None, (0, 0), (1, 1), (41, 60), (500, 500)])
def test_sizes_become_the_pictures_own(tmp_path, declared):
    (split,) = usable(tmp_path, {"a.xml": voc(size=declared), "a.jpg": PICTURE})
    assert split.sizes.tolist() == [[40, 60]]


@pytest.mark.parametrize("actual", [(20, 30), (80, 120), (60, 40), (32, 32)])
def test_a_picture_changed_after_labelling_is_an_error(tmp_path, actual):
    with pytest.raises(UserError, match="a.xml: declares the size 60x40"):
        usable(tmp_path, {"a.xml": voc(), "a.jpg": picture_bytes(0, actual)})


@pytest.mark.parametrize(
    ("declared", "frame"), [((40, 60), [40, 60]), ((60, 40), [60, 40]), (None, [60, 40])]
)
def test_either_frame_of_a_turned_picture_is_accepted(tmp_path, declared, frame):
    exif = Image.Exif()
    exif[274] = 6
    (split,) = usable(tmp_path, {"a.xml": voc(size=declared), "a.jpg": picture_bytes(0, exif=exif)})
    assert split.sizes.tolist() == [frame]


def test_boxes_stay_as_labelled_and_are_counted(tmp_path, caplog):
    labels = coco("a.jpg")
    boxes = [[5, 5, 0, 9], [70, 5, 9, 9], [50, 5, 20, 9]]
    labels["annotations"] = [labels["annotations"][0] | {"bbox": box} for box in boxes]
    (split,) = usable(tmp_path, {"a.json": labels, "a.jpg": PICTURE})
    assert split.boxes[:, 2].tolist() == [5, 79, 70]
    assert "a.jpg has 2 boxes with no area" in caplog.text
    assert "a.jpg has 1 box past the edge" in caplog.text


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        ("dog", "Dog", True),
        ("stop sign", "stop_sign", True),
        ("car", "cars", True),
        ("café", "cafe", True),
        ("raccoon", "racoon", True),
        ("person", "perosn", True),
        ("cat", "car", False),
        ("class_1", "class_2", False),
        ("mask", "no-mask", False),
        ("+", "-", False),
    ],
)
def test_near_identical_names(tmp_path, first, second, alike):
    files = {"a.xml": voc(*[voc_object(first)] * 5), "b.xml": voc(voc_object(second))}
    found = messages(check_dataset(load_dataset(write(tmp_path, files))).problems, "warning")
    assert (f'b.xml: "{second}" and "{first}" are two classes' in found) == alike


def test_a_split_that_the_index_names_but_the_disk_lacks(tmp_path):
    index = "train: train/images\nval: valid/images\ntest: test/images\nnames: [cat]"
    files = {"data.yaml": index, "valid/images/a.jpg": PICTURE, "valid/labels/a.txt": ROW}
    problems = check_dataset(load_dataset(write(tmp_path, files))).problems
    assert "train/images as its train split" in messages(problems, "error")
    assert "test/images as its test split" in messages(problems, "warning")


def test_an_unclear_training_split_is_reported(tmp_path):
    dataset = load_dataset(
        write(tmp_path, {"day.json": coco("a.jpg"), "night.json": coco("b.jpg")})
    )
    assert "day or night" in messages(check_dataset(dataset).problems, "warning")
    assert "data.train=dusk" in messages(
        check_dataset(dataset, DataConfig(train="dusk")).problems, "error"
    )
