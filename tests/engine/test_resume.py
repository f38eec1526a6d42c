"""Stopping a run and continuing it."""

import json
import os
import shlex
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

import frcnn.engine.train
from frcnn.cli.main import main
from frcnn.engine.evaluate import Evaluator
from frcnn.engine.validation import Validation
from frcnn.models.backbone import Backbone
from scripts.kill_test import kill_repeatedly
from tests.engine.jobs import Job, signal_group_at, start_ranks, statuses
from tests.engine.runs import (
    before_step,
    command,
    contents,
    largest_gap,
    logged_steps,
    progress,
    write_data,
)


def with_fewer_shapes(data, *signalled):
    frcnn.engine.train.generated_root = lambda: data
    if signalled:
        signal_group_at(*signalled)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_default_recipe_ends_on_the_same_bits_after_sigterm_and_sigkill(data, tmp_path, ranks):
    def run(folder, *signalled):
        words = f"train device=cpu data.workers=2 train.steps=6 train.validations=2 output={folder}"
        return statuses(
            start_ranks(words.split(), *[partial(with_fewer_shapes, data, *signalled)] * ranks)
        )

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert run(whole) == [0] * ranks
    assert run(broken, 1, signal.SIGTERM) == [143] * ranks
    assert progress(broken).step == 2
    assert 137 in run(broken, 4, signal.SIGKILL)  # another rank may first notice that death
    assert progress(broken).step == 3
    assert run(broken) == [0] * ranks
    for name in ("resume.safetensors", "best.safetensors", "last.safetensors"):
        assert largest_gap(whole, broken, name) == 0
    assert (whole / "metrics.json").read_text() == (broken / "metrics.json").read_text()
    assert logged_steps(broken, "val/AP") == [3, 6]
    assert (broken / "train.log").read_text().count("Resumed from step") == 2


def test_a_run_survives_kills_at_random_moments(tmp_path):
    kills = kill_repeatedly(tmp_path, kills=5, seed=0)
    assert kills[-1].saved_step > 0 and any(kill.during_save for kill in kills)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_stopped_run_prints_the_command_that_continues_it(
    data, unbroken, tmp_path, monkeypatch, stop, capsys, number
):
    monkeypatch.chdir(tmp_path)
    stop([word for word in command(data, "") if word != "output="], 2, number)
    _, _, _, *words = shlex.split(capsys.readouterr().out.partition("To continue:\n")[2])
    assert main([*words, "data.workers=1"]) == 0
    assert "Resumed from step 2." in capsys.readouterr().out
    (folder,) = Path("runs").iterdir()
    assert largest_gap(folder, unbroken) == 0
    assert progress(folder).curves == progress(unbroken).curves


@pytest.mark.parametrize(
    "changes",
    [
        {"optim.name": "adamw", "optim.lr": 1e-3, "model.backbone.norm": "live"},
        {"optim.name": "muon", "optim.lr": 1e-3, "precision": "bf16"},
        {"model.roi.dynamic": True, "model.roi.dynamic_interval": 3, "model.roi.dropout": 0.5},
    ],
)
def test_all_state_is_restored_and_all_randomness_repeats(
    data, tmp_path, stop, monkeypatch, changes
):
    def dropping_at_random(self, pictures):
        return forward(self, torch.dropout(pictures, 0.1, self.training))

    forward = Backbone.forward
    monkeypatch.setattr(Backbone, "forward", dropping_at_random)
    assert main(command(data, tmp_path / "whole", changes)) == 0
    stop(command(data, tmp_path / "broken", changes), 2)
    assert main(command(data, tmp_path / "broken", changes)) == 0
    assert largest_gap(tmp_path / "whole", tmp_path / "broken") == 0


@pytest.mark.parametrize(
    ("owner", "method", "validated"), [(Evaluator, "run", 0), (Validation, "report", 6)]
)
def test_a_signal_during_scoring_loses_nothing(
    data, unbroken, tmp_path, monkeypatch, owner, method, validated
):
    def signalled(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, signalled)
    assert main(command(data, tmp_path)) == 143
    assert progress(tmp_path).validated == validated
    monkeypatch.undo()
    assert main(command(data, tmp_path)) == 0
    assert (tmp_path / "metrics.json").read_text() == (unbroken / "metrics.json").read_text()
    assert logged_steps(tmp_path, "val/AP") == [3, 6]


def test_a_changed_config_is_named(data, tmp_path, stop, capsys):
    stop(command(data, tmp_path, {"seed": 3}), 1)
    assert main(command(data, tmp_path, {"optim.lr": 0.5})) == 1
    shown = capsys.readouterr().err
    assert "optim.lr was 0.01 and is now 0.5" in shown
    assert "seed was 3 and is now not given" in shown
    assert progress(tmp_path).step == 1


@pytest.mark.parametrize(("split", "name"), [("train", "training"), ("val", "validation")])
def test_changed_labels_are_named(tmp_path, stop, capsys, split, name):
    words = command(write_data(tmp_path / "data"), tmp_path / "run")
    stop(words, 1)
    file = tmp_path / f"data/annotations/instances_{split}.json"
    labels = json.loads(file.read_text())
    labels["annotations"][0]["bbox"][2] -= 1
    file.write_text(json.dumps(labels))
    assert main(words) == 1
    assert f"The {name} labels are not those" in capsys.readouterr().err


def test_the_data_may_move_and_a_free_key_that_is_left_out_is_reset(
    data, unbroken, tmp_path, stop, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    stop(command(data, "run", {"train.max_bad_steps": 7}), 2)
    assert main(command(shutil.copytree(data, "moved"), "run")) == 0
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert config["data"]["root"] == os.path.abspath("moved")
    assert config["train"]["max_bad_steps"] == 20
    assert largest_gap(Path("run"), unbroken) == 0


def test_a_run_continues_under_its_own_config_file(data, unbroken, tmp_path, stop):
    stop(command(data, tmp_path), 4)
    assert main(["train", f"config={tmp_path}", f"output={tmp_path}"]) == 0
    assert largest_gap(tmp_path, unbroken) == 0


def test_a_finished_run_is_left_as_it_is(data, unbroken, capsys):
    before = contents(unbroken)
    assert main(command(data, unbroken)) == 0
    assert "finished already" in capsys.readouterr().out
    assert main(command(data, unbroken, {"train.steps": 7})) == 1
    assert "train.steps was 6 and is now 7" in capsys.readouterr().err
    assert contents(unbroken) == before


@pytest.mark.parametrize("name", ["best.safetensors", "tensorboard/events.out.tfevents.1"])
def test_results_that_no_run_left_are_kept(data, tmp_path, capsys, name):
    (tmp_path / "tensorboard").mkdir()
    (tmp_path / name).write_bytes(b"mine")
    assert main(command(data, tmp_path)) == 1
    assert name in capsys.readouterr().err
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("resume.safetensors", lambda old: old[:-9], "resume.safetensors is damaged"),
        ("run.json", lambda old: old[:-9], "run.json is damaged"),
        ("run.json", lambda old: old.replace(b'_version": 1', b'_version": 2'), "newer frcnn"),
        ("resume.safetensors", lambda old: old.replace(b"updates", b"unknown"), "does not fit"),
    ],
)
def test_a_damaged_folder_is_named(data, tmp_path, stop, capsys, name, spoil, message):
    stop(command(data, tmp_path), 1)
    (tmp_path / name).write_bytes(spoil((tmp_path / name).read_bytes()))
    assert main(command(data, tmp_path)) == 1
    assert message in capsys.readouterr().err


def pause_at_the_second_step(flag):
    def pause(*_):
        flag.touch()
        signal.pause()

    before_step(setattr, 1, pause)


def test_the_lock_keeps_a_second_job_out_and_dies_with_the_trainer(data, tmp_path, capsys):
    words = command(data, tmp_path / "run")
    first = Job([*words, "data.workers=1"], partial(pause_at_the_second_step, tmp_path / "paused"))
    try:
        while first.process.is_alive() and not (tmp_path / "paused").exists():
            time.sleep(0.05)
        before = contents(tmp_path)
        assert main(words) == 1
        assert "Another job is writing" in capsys.readouterr().err
        assert contents(tmp_path) == before
        first.process.kill()  # its loader worker lives on for now
        first.process.join()
        assert main(words) == 0
    finally:
        first.process.kill()
        first.wait()
