"""What a release wrote still opens. Each folder in stored/ is a run that it stopped at step 4.

The expected values are that release's own, from the same model file and from an unbroken run.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import frcnn
from frcnn.cli.main import main
from tests.engine.runs import command, logged_steps, progress

STORED = Path(__file__).parent / "stored" / "0.1.0"
CHANGES = {
    "optim.name": "adamw",
    "optim.lr": 1e-3,
    "model.backbone.strides": [4, 8],
    "model.neck.channels": 8,
    "model.roi.width": 8,
    "model.roi.pool_size": 3,
}


def test_its_run_continues(data, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    assert main(command(data, folder, CHANGES)) == 0
    assert logged_steps(folder) == [5, 6]
    losses = [loss for _, loss in progress(folder).curves["loss/total"]]
    assert losses == pytest.approx([2.39844, 2.37633, 2.36453, 2.31902, 2.30898, 2.29991], abs=5e-3)


def test_its_model_predicts_the_same():
    picture = np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8)
    (found,) = frcnn.load(STORED / "last.safetensors", "cpu").predict(picture, threshold=0)
    assert (len(found), found.names[0]) == (30, "ellipse")
    assert found.boxes[0] == pytest.approx([46.13, 5.92, 62.09, 21.85], abs=0.01)
    assert found.scores[:3] == pytest.approx([0.201071, 0.200999, 0.200977], abs=1e-5)
