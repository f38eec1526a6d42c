"""A model is scored on the labels that it wrote itself, and then one thing is spoilt at a time."""

import json
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

import frcnn
from frcnn.cli.main import main
from tests.tiny_models import picture, write_tiny_model

SIZES = [(64, 96), (300, 200), (128, 180), (64, 96), (500, 700), (90, 60)]
FAR_TOO_LARGE = "model.anchors.sizes=[[600],[1200],[2400]]"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    settings = {"test.max_detections": 12, "test.nms_iou": 0.1}
    return write_tiny_model(tmp_path_factory.mktemp("model") / "m.safetensors", settings)


@pytest.fixture(scope="module")
def labelled(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for seed, size in enumerate(SIZES):
        Image.fromarray(picture(*size, seed)).save(folder / f"{seed}.jpg")
    words = [f"checkpoint={checkpoint}", f"source={folder}", f"output={folder / 'out'}"]
    assert main(["predict", *words, "threshold=0", "labels=coco", "draw=false", "device=cpu"]) == 0
    return folder / "out" / "dataset"


@pytest.fixture
def evaluate(checkpoint, labelled, tmp_path_factory, capsys):
    def run(*overrides, root=labelled):
        output = tmp_path_factory.mktemp("evaluation")
        words = [f"checkpoint={checkpoint}", f"data.root={root}", f"output={output}", *overrides]
        assert main(["evaluate", *words, "device=cpu", "data.workers=0"]) == 0
        metrics, analysis, detections = (
            json.loads((output / f"{name}.json").read_bytes())
            for name in ("metrics", "analysis", "detections")
        )
        return {
            "AP50": metrics["coco"]["AP50"],
            "lost": {name: stage["lost"] for name, stage in analysis["funnel"]["stages"].items()},
            "costs": {kind: error["AP50_cost"] for kind, error in analysis["errors"].items()},
            "advice": shlex.split(capsys.readouterr().out.partition("with:")[2].partition("\n")[0]),
            "detections": detections,
        }

    return run


def largest(counts):
    return max(counts, key=counts.get)


def with_edited_labels(labelled, folder, edit):
    root = shutil.copytree(labelled, folder / "edited")
    labels = json.loads((root / "model-labelled.json").read_bytes())
    for annotation in labels["annotations"]:
        edit(annotation)
    (root / "model-labelled.json").write_text(json.dumps(labels))
    return root


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_model_file_predicts_what_evaluate_saw(evaluate, checkpoint, labelled, batch_size):
    seen = evaluate()
    assert (seen["AP50"], sum(seen["lost"].values()), seen["advice"]) == (1, 0, [])
    files = sorted((labelled / "images").iterdir())
    predictions = frcnn.load(checkpoint, "cpu").predict(files, threshold=0, batch_size=batch_size)
    for image_id, found in enumerate(predictions, 1):
        rows = [row for row in seen["detections"] if row["image_id"] == image_id]
        rows.sort(key=lambda row: -row["score"])
        assert [row["category_id"] - 1 for row in rows] == found.labels.tolist() != []
        np.testing.assert_allclose([row["score"] for row in rows], found.scores, atol=1e-4)
        boxes = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
        np.testing.assert_allclose([row["bbox"] for row in rows], boxes, atol=0.02)


def test_a_top_n_of_five_loses_proposals_and_the_advice_brings_them_back(evaluate):
    spoilt = evaluate("model.rpn.test_top_n=5")
    assert largest(spoilt["lost"]) == "proposal_kept"
    assert spoilt["advice"] == ["model.rpn.test_top_n=1000"]
    assert evaluate("model.rpn.test_top_n=5", *spoilt["advice"])["lost"]["proposal_kept"] == 0


def test_anchors_far_too_large_are_named_and_the_advice_fits_them(evaluate):
    spoilt = evaluate(FAR_TOO_LARGE)
    assert spoilt["lost"]["anchor"] > 0.8 * sum(spoilt["lost"].values())
    assert (
        evaluate(FAR_TOO_LARGE, *spoilt["advice"])["lost"]["anchor"] < spoilt["lost"]["anchor"] / 5
    )


def test_swapped_labels_are_class_errors(evaluate, labelled, tmp_path):
    def swap(annotation):
        annotation["category_id"] = annotation["category_id"] % 3 + 1

    spoilt = evaluate(root=with_edited_labels(labelled, tmp_path, swap))
    assert largest(spoilt["costs"]) == "class"


def test_shifted_labels_are_position_errors(evaluate, labelled, tmp_path):
    def shift(annotation):
        left, _, width, _ = annotation["bbox"]
        annotation["bbox"][0] += 0.4 * width * (-1 if left > 0.4 * width else 1)

    spoilt = evaluate(root=with_edited_labels(labelled, tmp_path, shift))
    assert largest(spoilt["costs"]) == "position"
