import json
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import frcnn
from frcnn.cli.main import main
from frcnn.export import onnx_file
from frcnn.export.graph import build_graph
from tests.tiny_models import CLASSES, ONE_MAP, picture, write_tiny_model

FAMILIES = {
    "fpn": {"anchors.grid": "torchvision", "roi.aligned": False},
    "c4": ONE_MAP | {"roi.head": "backbone", "roi.pool_samples": 0, "roi.pool_size": 4},
    "vgg": ONE_MAP
    | {"backbone.name": "vgg11", "input.canvas_multiple": 1, "roi.pooler": "pool", "roi.width": 8},
    "cascade": {"roi.cascade_ious": [0.6], "backbone.norm": "group", "neck.norm": "group"},
    "mirrored": {"test.flip": True, "test.objectness_share": 0.3, "test.nms": "soft"},
}
THRESHOLDS = (0.25, 0.5, 0.75)


def export(folder, changes, *words):
    checkpoint = write_tiny_model(folder / "tiny.safetensors", changes, THRESHOLDS)
    return main(["export", f"checkpoint={checkpoint}", f"output={folder / 'out'}", *words])


@pytest.fixture(scope="module", params=FAMILIES)
def exported(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    assert export(folder, FAMILIES[request.param]) == 0
    return folder / "out" / "model.onnx", frcnn.load(folder / "tiny.safetensors", "cpu")


def test_onnxruntime_finds_what_predict_finds(exported):
    path, predictor = exported
    session = onnxruntime.InferenceSession(path)
    for height, width in (64, 96), (45, 71), (333, 211), (60, 400):
        image = picture(height, width, seed=5)
        boxes, scores, labels = session.run(["boxes", "scores", "labels"], {"image": image})
        [found] = predictor.predict(image, threshold=0)
        assert len(found) > 5
        np.testing.assert_allclose(scores, found.scores, atol=1e-4)
        # RoIPool gives close boxes the very same score, and those come in no fixed order.
        theirs = np.lexsort((boxes.sum(1), scores))
        ours = np.lexsort((found.boxes.sum(1), found.scores))
        assert labels[theirs].tolist() == found.labels[ours].tolist()
        np.testing.assert_allclose(boxes[theirs], found.boxes[ours], atol=0.02)


def test_a_picture_with_no_detections_gives_empty_outputs(exported):
    """The exported graph, with its class layers made to answer "background" to everything."""
    model = onnx.load(exported[0])
    for weights in model.graph.initializer:
        if re.search(r"heads\.\d\.logits\.bias", weights.name):
            weights.raw_data = np.array([1e6, 0, 0, 0], np.float32).tobytes()
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for size in (1, 1), (50, 70), (900, 3):
        outputs = session.run(None, {"image": np.zeros((*size, 3), np.uint8)})
        assert [output.shape for output in outputs] == [(0, 4), (0,), (0,)]


def test_the_file_stands_alone(exported):
    path, _ = exported
    assert list(path.parent.iterdir()) == [path]
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    assert [value.name for value in model.graph.output] == ["boxes", "scores", "labels"]
    [image] = onnxruntime.InferenceSession(path).get_inputs()
    assert (image.type, image.shape) == ("tensor(uint8)", ["height", "width", 3])
    facts = {entry.key: tuple(json.loads(entry.value)) for entry in model.metadata_props}
    assert facts == {"classes": CLASSES, "class_ids": (3, 7, 9), "thresholds": THRESHOLDS}
    assert b"stack_trace" not in path.read_bytes()


def test_no_detections_and_a_wrong_graph(tmp_path, monkeypatch, capsys):
    """With nothing detected, the check must still notice a graph that computes something else."""
    graphs = []

    def remembered(predictor):
        graphs.append(build_graph(predictor))
        return onnx.ModelProto.FromString(graphs[0].SerializeToString())

    monkeypatch.setattr(onnx_file, "build_graph", remembered)
    assert export(tmp_path, ONE_MAP, "model.test.min_score=1") == 0

    monkeypatch.setattr(onnx_file, "build_graph", lambda _: graphs[0])
    other = frcnn.load(tmp_path / "tiny.safetensors", "cpu", overrides={"test.min_score": 1})
    with torch.no_grad():
        other.detector.roi_heads.heads[0].deltas.bias += 0.3
    with pytest.raises(frcnn.UserError, match="nothing was written"):
        onnx_file.export_onnx(other, tmp_path / "wrong.onnx")
    assert not (tmp_path / "wrong.onnx").exists()

    assert export(tmp_path, ONE_MAP) == 1
    assert "model.onnx exists" in capsys.readouterr().err


def test_several_scales_are_refused_with_a_remedy(tmp_path, capsys):
    assert export(tmp_path, {"test.scales": [2]}) == 1
    assert "model.test.scales" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
