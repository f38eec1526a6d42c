import json
import subprocess
import sys

import pytest

from frcnn.cli.main import main

BOXES = [[10, 10, 30, 30], [60, 60, 30, 30]]


def arguments(folder, object_ids=(1, 2)):
    """Labels with no pictures, and the same boxes as detections."""
    rows = [{"image_id": 5, "category_id": 3, "bbox": box} for box in BOXES]
    labels = {
        "images": [{"id": 5, "file_name": "a.jpg", "width": 100, "height": 100}],
        "categories": [{"id": 3, "name": "cat"}],
        "annotations": [row | {"id": number} for row, number in zip(rows, object_ids, strict=True)],
    }
    (folder / "labels.json").write_text(json.dumps(labels))
    (folder / "found.json").write_text(json.dumps([row | {"score": 0.01} for row in rows]))
    keys = {"data.root": "labels.json", "detections": "found.json", "output": "out"}
    return ["evaluate", *(f"{key}={folder / name}" for key, name in keys.items())]


@pytest.mark.parametrize("scorer", ["fast", "pycocotools"])
@pytest.mark.parametrize("object_ids", [(0, 1), (4, 4)])
def test_object_ids_and_low_scores_cost_nothing(tmp_path, object_ids, scorer):
    assert main([*arguments(tmp_path, object_ids), f"scorer={scorer}"]) == 0
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert metrics["coco"]["AP"] == metrics["per_class"]["cat"]["mAP07"] == pytest.approx(1)


def test_scoring_a_file_does_not_import_torch(tmp_path):
    code = "import sys; from frcnn.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, *arguments(tmp_path)]).returncode == 0


def test_a_finished_evaluation_is_kept(tmp_path, capsys):
    command = arguments(tmp_path)
    assert main(command) == 0
    before = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    (tmp_path / "found.json").write_text("[]")
    assert main(command) == 1
    assert "Choose another output" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in (tmp_path / "out").iterdir()} == before


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("checkpoint=x", "one of"),
        ("model.test.flip=true", "need checkpoint"),
        ("split=x", "split=x"),
    ],
)
def test_mistakes_are_explained(tmp_path, capsys, extra, message):
    assert main([*arguments(tmp_path), extra]) == 1
    assert message in capsys.readouterr().err
