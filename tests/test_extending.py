"""The examples of docs/extending.md work, and docs/models.md leaves no key out."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from frcnn.config.model import ModelConfig
from frcnn.config.section import key_types
from frcnn.data.synthetic import write_shapes
from frcnn.model_file import read_model
from frcnn.ops.losses import BOX_LOSSES
from frcnn.ops.matching import MATCHERS
from tests.models.cases import batch_of, detector_of, truth_of

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "extending.md").read_text("utf-8")


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("extending") / "mine.py"
    path.write_text("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), "utf-8")
    yield runpy.run_path(str(path), run_name="mine")
    del MATCHERS["strict"], BOX_LOSSES["log_l1"]


def test_the_command_trains_a_model_that_loads(script, tmp_path):
    words = re.search(r"python mine.py (.*)", PAGE)[1].split()
    data = write_shapes(tmp_path / "data", {"train": 4, "val": 2})
    words += [f"data.root={data}", f"output={tmp_path}/run", "train.steps=1", "device=cpu"]
    assert script["main"](words) == 0
    detector = read_model(tmp_path / "run" / "last.safetensors").build()
    assert detector.config.input.std == (0.25, 0.25, 0.25)
    assert detector.rpn.target_layer.matcher is MATCHERS["strict"]


@torch.no_grad()
def test_the_matcher_and_the_loss_take_effect(script):
    images, _, seeds = batch_of([(64, 64)])
    truth = truth_of([[(20, 20, 24, 24, 0)]])
    usual, _ = detector_of().losses(images, truth, seeds)
    _, counts = detector_of({"rpn.matcher": "strict"}).losses(images, truth, seeds)
    assert usual["rpn_box"] > 0 and counts["positive_anchors"] == 0
    losses, _ = detector_of({"rpn.box_loss": "log_l1"}).losses(images, truth, seeds)
    assert 0 < losses["rpn_box"] < usual["rpn_box"]


def test_every_model_key_is_documented():
    page = (DOCS / "models.md").read_text("utf-8")
    assert [key for key in key_types(ModelConfig) if f"`{key.split('.')[1]}`" not in page] == []
