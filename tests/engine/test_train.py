"""What a whole run leaves behind."""

import io
import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from rich.console import Console
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import frcnn
from frcnn.cli.main import main
from frcnn.config.run import RunConfig
from frcnn.config.section import key_types
from frcnn.engine import board as board_module
from frcnn.engine.validation import Validation
from frcnn.model_file import read_model
from frcnn.report.terminal import console
from tests.engine.runs import (
    before_step,
    board,
    command,
    largest_gap,
    logged_steps,
    progress,
    write_data,
)
from tests.tiny_models import write_tiny_model

NAMES = ["<script>", "=1+1", "[red]", "${x}", "größe"]


def hyperparameters(folder):
    (content,) = board(folder).PluginTagToContent("hparams").values()
    return parse_session_start_info_plugin_data(content).hparams


def test_a_run_writes_its_files_and_its_provenance(unbroken):
    assert {file.name for file in unbroken.iterdir()} == {
        *("config.yaml", "run.json", "train.log", "tensorboard", ".lock"),
        *("best.safetensors", "last.safetensors", "resume.safetensors"),
        *("metrics.json", "analysis.json", "detections.json", "report.html"),
    }
    record = json.loads((unbroken / "run.json").read_text())
    (start,) = record["starts"]
    assert start["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert (start["seed"], start["hardware"]["ranks"]) == (0, 1) and "git_commit" in start
    assert len(set(record["labels"].values())) == 2


def test_tensorboard_has_each_curve_at_each_step_once(unbroken):
    losses = [f"loss/{name}" for name in ("rpn_class", "rpn_box", "roi_class", "roi_box")]
    sampled = [f"targets/{a}_{b}" for a in ("positive", "negative") for b in ("anchors", "rois")]
    others = ["targets/objects_without_anchor", "targets/proposal_recall", "optim/learning_rate"]
    speeds = ["speed/images_per_second", "speed/data_wait_share"]
    events = board(unbroken)
    for tag in [*losses, *sampled, *others, *speeds]:
        assert [event.step for event in events.Scalars(tag)] == [1, 2, 3, 4, 5, 6], tag
    for tag in ("val/AP", "val/AP50", "val/loss", "val/proposal_AR100"):
        assert [event.step for event in events.Scalars(tag)] == [3, 6], tag

    def values(tag):
        return np.array([event.value for event in events.Scalars(tag)])

    assert sum(map(values, losses)) == pytest.approx(values("loss/total"))
    assert values("targets/positive_anchors") + values("targets/negative_anchors") == pytest.approx(
        32
    )
    rates = [1e-5, 0.005005, 0.01, 0.01, 1e-3, 1e-4]
    assert values("optim/learning_rate") == pytest.approx(rates)
    metrics = json.loads((unbroken / "metrics.json").read_text())
    assert values("val/AP").max() == pytest.approx(metrics["coco"]["AP"])


def test_tensorboard_has_pictures_of_each_stage(unbroken):
    events = board(unbroken)
    tags = events.Tags()["images"]
    assert [tag.split()[0] for tag in tags] == ["anchors", "proposals", "detections"]
    for tag in tags:
        first, last = events.Images(tag)
        assert (first.step, last.step) == (3, 6)
        assert Image.open(io.BytesIO(last.encoded_image_string)).size == (640, 427)


def test_a_sweep_over_matchers_writes_two_runs(data, unbroken, tmp_path):
    assert main([*command(data, tmp_path), "-m", "model.rpn.matcher=max_iou,greedy"]) == 0
    assert largest_gap(tmp_path / "0", unbroken) == 0 < largest_gap(tmp_path / "1", unbroken)
    for folder, matcher in zip(sorted(tmp_path.iterdir()), ("max_iou", "greedy"), strict=True):
        assert hyperparameters(folder)["model.rpn.matcher"].string_value == matcher
        assert read_model(folder / "best.safetensors").card.model.rpn.matcher == matcher
        assert (folder / "metrics.json").exists()


def test_a_corrected_command_replaces_an_attempt_that_saved_nothing(data, tmp_path):
    assert main(command(data, tmp_path, {"optim.lr": 1e12, "train.validations": 1})) == 1
    assert main(command(data, tmp_path)) == 0
    assert hyperparameters(tmp_path)["optim.lr"].number_value == 0.01
    assert logged_steps(tmp_path) == [1, 2, 3, 4, 5, 6]


def test_config_yaml_repeats_a_fitted_run_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(Path("data"))
    words = "data.root=data model.backbone.name=test_resnet model.backbone.pretrained=false"
    words += " device=cpu model.input.short_side=64 train.epochs=1 train.validations=1"
    assert main(["train", *words.split(), "output=first"]) == 0
    monkeypatch.chdir("data")
    assert main(["train", "config=../first/config.yaml", "output=../second"]) == 0
    first, second = tmp_path / "first", tmp_path / "second"
    assert largest_gap(first, second) == 0
    assert (first / "config.yaml").read_text() == (second / "config.yaml").read_text()


def test_validation_changes_no_buffer_and_no_later_step(data, tmp_path):
    for count in (1, 3):
        changes = {"model.backbone.norm": "live", "train.validations": count, "train.steps": 3}
        assert main(command(data, tmp_path / str(count), changes)) == 0
    assert largest_gap(tmp_path / "1", tmp_path / "3") == 0


@pytest.mark.parametrize(("keep", "step"), [("best", 2), ("last", 3)])
def test_the_model_that_is_kept_is_the_one_reported_even_after_a_restart(
    data, tmp_path, monkeypatch, stop, keep, step
):
    figures = ({"val/AP": ap} for ap in (0.1, 0.3, 0.2))
    monkeypatch.setattr(Validation, "_figures", lambda *_: next(figures))
    words = command(data, tmp_path, {"train.keep": keep, "train.steps": 3, "train.validations": 3})
    stop(words, 3)
    assert main(words) == 0
    best, last = (read_model(tmp_path / f"{name}.safetensors") for name in ("best", "last"))
    assert (best.card.origin.step, last.card.origin.step) == (step, 3)
    again = [f"checkpoint={best.source}", f"data.root={data}", f"output={tmp_path}/again"]
    assert main(["evaluate", *again, "device=cpu"]) == 0
    reported, rescored = (tmp_path / part / "detections.json" for part in ("", "again"))
    assert reported.read_text() == rescored.read_text()


def test_the_model_files_hold_the_weight_average(unbroken):
    weights = read_model(unbroken / "last.safetensors").weights
    state = safetensors.torch.load_file(unbroken / "resume.safetensors")
    assert all(torch.equal(value, state[f"average/{name}"]) for name, value in weights.items())
    assert not torch.equal(weights["rpn.logits.weight"], state["model/rpn.logits.weight"])


def test_class_names_come_out_as_typed(tmp_path, monkeypatch):
    """Also on a terminal, where one progress bar is shown inside another."""
    data = write_data(tmp_path / "data")
    for file in data.glob("annotations/*.json"):
        labels = json.loads(file.read_text())
        labels["categories"] = [{"id": 10 * n, "name": name} for n, name in enumerate(NAMES)]
        for number, item in enumerate(labels["annotations"]):
            item["category_id"] = 10 * (number % len(NAMES))
        file.write_text(json.dumps(labels))

    def draw_boxes(picture, boxes, texts=None, **options):
        captions.extend(texts or [])
        return draw(picture, boxes, texts, **options)

    captions, draw = [], board_module.draw_boxes
    monkeypatch.setattr(board_module, "draw_boxes", draw_boxes)
    monkeypatch.setattr(board_module, "DEFAULT_THRESHOLD", 0)
    monkeypatch.setattr(Console, "is_terminal", True)
    run = tmp_path / "run"
    with console.capture() as terminal:
        assert main(command(data, run)) == 0

    assert "Training" in terminal.get() and all(f"\n{name} " in terminal.get() for name in NAMES)
    assert {f"val_class_AP/{name}" for name in NAMES} <= set(board(run).Tags()["scalars"])
    assert captions and {caption.rpartition(" ")[0] for caption in captions} <= set(NAMES)
    card = frcnn.load(run / "best.safetensors").card
    assert (list(card.classes), card.class_ids) == (NAMES, (0, 10, 20, 30, 40))
    assert list(json.loads((run / "metrics.json").read_bytes())["per_class"]) == NAMES


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_float32_and_resumes_in_it(
    data, unbroken, tmp_path, stop, precision
):
    stop(command(data, tmp_path, {"precision": precision}), 2)
    mixed, plain = (dict(progress(f).curves["loss/total"])[1] for f in (tmp_path, unbroken))
    assert mixed != plain and mixed == pytest.approx(plain, rel=0.05)
    assert main(command(data, tmp_path)) == 0
    assert progress(tmp_path).skipped_steps == 0


def test_init_brings_its_architecture_and_is_not_needed_to_resume(
    data, tmp_path, monkeypatch, stop, capsys
):
    file = write_tiny_model(tmp_path / "start.safetensors", {"neck.channels": 24})
    start, seen = read_model(file).weights, {}
    before_step(
        monkeypatch.setattr, 0, lambda step, _: seen.update(deepcopy(step.detector.state_dict()))
    )
    words = f"train init={file} data.root={data} output={tmp_path}/run train.steps=2 device=cpu"
    stop(words.split(), 1)
    assert "Classes new: rectangle, ellipse, triangle, cross" in capsys.readouterr().out
    shared = [name for name in start if not name.startswith("roi_heads")]
    assert shared and all(torch.equal(seen[name], start[name]) for name in shared)
    file.unlink()
    assert main(words.split()) == 0
    assert read_model(tmp_path / "run/best.safetensors").card.model.neck.channels == 24


def test_none_of_thousands_of_objects_is_dropped(tmp_path, monkeypatch):
    file = write_data(tmp_path / "data", val=0) / "annotations/instances_train.json"
    boxes = [[n % 80, n // 80, 12, 12] for n in range(2000)]
    labels = json.loads(file.read_text())
    labels["images"] = labels["images"][:1]
    labels["annotations"] = [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]
    file.write_text(json.dumps(labels))
    terms = {}
    before_step(monkeypatch.setattr, 0, lambda step, batch: terms.update(step.gradients(batch)))
    changes = {"train.steps": 1, "train.batch_size": 1}
    assert main(command(tmp_path / "data", tmp_path / "run", changes)) == 0
    assert terms["objects"].tolist() == [2000]


def test_an_output_that_is_a_file_is_named(data, tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(command(data, tmp_path / "file")) == 1
    assert f"Cannot use {tmp_path / 'file'}" in capsys.readouterr().err


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    keys = [key for key in key_types(RunConfig) if not key.startswith("model.")]
    assert [key for key in keys if f"`{key}`" not in manual] == []
