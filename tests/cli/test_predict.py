import json
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import frcnn
from frcnn.background import THREADS
from frcnn.cli import predict_job
from frcnn.cli.main import main
from frcnn.data.check import require_usable
from frcnn.data.dataset import load_dataset
from frcnn.data.images import read_image
from tests.tiny_models import CLASSES, picture, write_tiny_model

NAMES = ["a.bmp", "a.bmp.jpg", "a.png", "day [1]/x.JPG", "été/x.JPG"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "m.safetensors")


@pytest.fixture
def photos(tmp_path):
    for seed, name in enumerate(NAMES):
        path = tmp_path / "photos" / name
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(picture(70 + 9 * seed, 100, seed)).save(path)
    return tmp_path / "photos"


@pytest.fixture
def predict(checkpoint, photos, tmp_path):
    def run(*words, source=photos, output=tmp_path / "out", status=0):
        keys = [f"checkpoint={checkpoint}", f"source={source}", f"output={output}", "device=cpu"]
        assert main(["predict", *keys, *words]) == status
        path = output / "predictions.json"
        return json.loads(path.read_text()) if path.exists() else None

    return run


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_folder_gives_what_python_gives(predict, checkpoint, photos, tmp_path):
    files = [photos / name for name in NAMES]
    expected = frcnn.load(checkpoint, "cpu").predict(files)
    rows = predict()
    assert rows == [found.to_dict() for found in expected]
    assert list(rows[0]) == ["file", "width", "height", "detections"]
    assert list(rows[0]["detections"][0]) == ["box", "score", "name"]
    drawn = tmp_path / "out" / "drawn"
    assert sorted(contents(drawn)) == sorted(["a.bmp.jpg.jpg", *NAMES[1:]])
    assert 0.02 < (read_image(drawn / "a.png") != read_image(photos / "a.png")).mean() < 1


@pytest.mark.parametrize(
    ("source", "names"),
    [("**/*.JPG", NAMES[3:]), ("a.png", ["a.png"]), ("day [1]", [NAMES[3]]), ("a.*", NAMES[:3])],
)
def test_files_folders_and_patterns(predict, photos, tmp_path, source, names):
    rows = predict("draw=false", source=photos / source)
    assert [row["file"] for row in rows] == [str(photos / name) for name in names]
    assert not (tmp_path / "out" / "drawn").exists()


def test_bad_files_are_listed_and_the_rest_go_on(predict, photos, capsys):
    (photos / "a.jpeg").write_bytes((photos / NAMES[3]).read_bytes()[:900])
    (photos / "empty.png").touch()
    (photos / "phone.heic").touch()
    rows = predict("batch_size=3", status=1)
    assert [(Path(row["file"]), row["height"]) for row in rows] == [
        (photos / name, 70 + 9 * seed) for seed, name in enumerate(NAMES)
    ]
    said = "".join(capsys.readouterr())
    assert all(word in said for word in ("a.jpeg", "empty.png", ".heic", "2 files"))


def test_neither_inputs_nor_results_are_overwritten(predict, photos, capsys):
    inputs = contents(photos)
    predict("labels=yolo", output=photos)
    everything = contents(photos)
    assert inputs.items() < everything.items()
    predict("threshold=0", output=photos, status=1)
    assert contents(photos) == everything
    assert len(predict()) == len(NAMES)  # the drawings are not taken for input
    assert "Passing over 10 pictures" in "".join(capsys.readouterr())


@pytest.mark.parametrize("form", ["coco", "voc", "yolo"])
def test_labels_read_back_as_the_same_boxes(predict, tmp_path, form):
    rows = {row["height"]: row["detections"] for row in predict(f"labels={form}", "draw=false")}
    dataset = load_dataset(str(tmp_path / "out" / "dataset"))
    [split] = require_usable(dataset, *map(dataset.select, dataset.split_names))
    assert sorted(split.sizes[:, 0]) == sorted(rows)
    for image, (height, _) in enumerate(split.sizes):
        own = split.rows(image)
        assert [split.classes[n] for n in split.labels[own]] == [d["name"] for d in rows[height]]
        np.testing.assert_allclose(split.boxes[own], [d["box"] for d in rows[height]], atol=0.01)


def test_thresholds_by_class_tiles_and_model_keys(predict):
    rows = predict("threshold={cat:1,traffic light:1}", "tile=64", "model.test.flip=true")
    assert {found["name"] for row in rows for found in row["detections"]} == {CLASSES[2]}


@pytest.mark.parametrize("word", ["threshold={dog:0.5}", "tile=5", "source=nowhere"])
def test_a_mistake_writes_nothing(predict, tmp_path, capsys, word):
    predict(word, status=1)
    assert word.partition("=")[0] in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_only_a_few_pictures_are_held_at_a_time(predict, photos, monkeypatch):
    for number in range(4 * THREADS + 20):
        (photos / f"{number}.png").hardlink_to(photos / "a.png")
    read, held = [], []

    def counting(file):
        pixels = read_image(file)
        read.append(weakref.ref(pixels))
        held.append(sum(each() is not None for each in read))
        return pixels

    monkeypatch.setattr(predict_job, "read_image", counting)
    assert len(predict()) == len(held)
    assert max(held) <= 2 * THREADS + 6


def test_an_interruption_keeps_the_work_under_another_name(predict, tmp_path, monkeypatch):
    to_dict = frcnn.Prediction.to_dict

    def interrupted(found):
        if found.file.endswith(NAMES[2]):
            raise KeyboardInterrupt
        return to_dict(found)

    monkeypatch.setattr(frcnn.Prediction, "to_dict", interrupted)
    assert predict(status=130) is None
    assert len(json.loads((tmp_path / "out" / "predictions.interrupted.json").read_text())) == 2
