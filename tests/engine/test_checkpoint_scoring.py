"""`evaluate checkpoint=`."""

import json

import numpy as np
import pytest

import frcnn
from frcnn.cli.main import main
from frcnn.data.synthetic import write_shapes
from tests.engine.runs import SCENE, command, write_data
from tests.tiny_models import write_tiny_model


def evaluate(model, data, output, *words):
    keys = [f"checkpoint={model}", f"data.root={data}", f"output={output}", "device=cpu"]
    return main(["evaluate", *keys, *words])


def read(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def relabel(data, change):
    file = data / "annotations/instances_val.json"
    labels = json.loads(file.read_text())
    change(labels)
    file.write_text(json.dumps(labels))
    return data


def test_a_model_file_predicts_what_was_scored(data, tmp_path):
    """With live norms and a resize, in which reloading could go wrong."""
    changes = {"model.backbone.norm": "live", "model.input.short_side": 70, "train.steps": 2}
    assert main(command(data, tmp_path, changes)) == 0
    scored, predictor = read(tmp_path, "detections"), frcnn.load(tmp_path / "best.safetensors")
    for image, found in enumerate(predictor.predict(sorted(data.glob("val/*")), threshold=0), 1):
        rows = [row for row in scored if row["image_id"] == image]
        boxes = np.array([row["bbox"] for row in rows])
        boxes[:, 2:] += boxes[:, :2]
        assert len(found) == len(rows) > 0
        # Scores that differ by rounding may swap places, so each box is paired with its nearest.
        nearest = np.abs(boxes[:, None] - found.boxes).max(2).argmin(1)
        np.testing.assert_allclose(found.boxes[nearest], boxes, atol=0.02)
        np.testing.assert_allclose(found.scores[nearest], [row["score"] for row in rows], atol=1e-4)
        assert (found.labels[nearest] + 1).tolist() == [row["category_id"] for row in rows]


def test_the_held_out_share_is_scored_only_on_the_data_it_was_held_out_of(tmp_path):
    data, run = write_data(tmp_path / "data", val=0), tmp_path / "run"
    assert main(command(data, run, {"data.holdout": 0.4, "train.steps": 1})) == 0
    model = run / "best.safetensors"
    assert evaluate(model, data.rename(tmp_path / "moved"), tmp_path / "same") == 0
    assert 0 < read(run, "metrics")["images"] < 10
    for name in ("metrics", "detections"):
        assert read(tmp_path / "same", name) == read(run, name)
    other = write_shapes(tmp_path / "other", {"train": 10}, SCENE, seed=1)
    assert evaluate(model, other, tmp_path / "all") == 0
    assert read(tmp_path / "all", "metrics")["images"] == 10


def test_classes_are_joined_by_name(unbroken, tmp_path, capsys):
    def renumber(labels):
        for category in labels["categories"]:
            category["id"] = 9 - category["id"]
        for item in labels["annotations"]:
            item["category_id"] = 9 - item["category_id"]
        labels["categories"][0]["name"] = "square"
        labels["categories"].reverse()

    data = relabel(write_data(tmp_path / "data"), renumber)
    assert evaluate(unbroken / "best.safetensors", data, tmp_path / "out") == 0
    assert "does not know square" in capsys.readouterr().out
    before, after = (
        read(folder, "metrics")["per_class"] for folder in (unbroken, tmp_path / "out")
    )
    assert after["ellipse"] == before["ellipse"] and before["ellipse"]["AP"] > 0
    assert after["square"]["AP"] == 0


def test_a_model_of_other_classes_is_refused(data, tmp_path, capsys):
    assert evaluate(write_tiny_model(tmp_path / "pets.safetensors"), data, tmp_path / "out") == 1
    assert "Classes are joined by name" in capsys.readouterr().err


def test_a_crowded_picture_raises_the_caps(unbroken, tmp_path):
    def crowd(labels):
        boxes = [[6 * (n % 15), 6 * (n // 15), 5, 5] for n in range(150)]
        labels["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]

    data = relabel(write_data(tmp_path / "data"), crowd)
    assert evaluate(unbroken / "best.safetensors", data, tmp_path / "out") == 0
    assert sum(row["image_id"] == 1 for row in read(tmp_path / "out", "detections")) >= 150


def test_model_keys_apply(data, unbroken, tmp_path):
    assert (
        evaluate(unbroken / "best.safetensors", data, tmp_path, "model.test.max_detections=2") == 0
    )
    assert len(read(tmp_path, "detections")) == 2 * 5


@pytest.mark.parametrize(
    ("file", "word", "message"),
    [
        ("best.safetensors", "model.roi.width=5", "do not fit"),
        ("best.safetensors", "split=test", "no such split"),
        ("resume.safetensors", "split=val", "resume.safetensors"),
    ],
)
def test_mistakes_are_explained(data, unbroken, tmp_path, capsys, file, word, message):
    assert evaluate(unbroken / file, data, tmp_path, word) == 1
    assert message in capsys.readouterr().err
