"""Each fault ends in a message or a counted skip, and the folder still resumes."""

import json
import multiprocessing
import os
import resource
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from frcnn.cli.main import main
from frcnn.data.batch_plan import TrainingPlan
from frcnn.engine.board import Board
from frcnn.model_file import read_model
from frcnn.models.detector import Detector
from tests.engine.jobs import Job
from tests.engine.runs import (
    EVERY_STEP,
    before_step,
    command,
    largest_gap,
    logged_steps,
    progress,
    spoil_losses,
    write_data,
)


def assert_resumes_exactly(data, folder, unbroken):
    assert main(command(data, folder)) == 0
    assert largest_gap(folder, unbroken) == 0
    assert logged_steps(folder) == [1, 2, 3, 4, 5, 6]


def test_one_bad_loss_skips_its_update_and_leaves_no_trace(data, tmp_path, monkeypatch, capsys):
    states = []
    for step in (1, 2, 3):
        before_step(monkeypatch.setattr, step, lambda trainer, _: states.append(state_of(trainer)))
    spoil_losses(monkeypatch.setattr, [1])
    assert main(command(data, tmp_path, {"model.backbone.norm": "live"})) == 0
    assert torch.equal(states[0], states[1]) and not torch.equal(states[1], states[2])
    assert "Skipped step 2, where the loss roi_box was not finite" in capsys.readouterr().out
    assert progress(tmp_path).skipped_steps == 1


def state_of(step):
    tensors = step.detector.state_dict() | step.optimiser.state()
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def test_a_run_of_bad_losses_names_step_term_and_picture(data, tmp_path, monkeypatch, capsys):
    def note_first_picture(self, step, *share):
        order = plan_order(self, step, *share)
        pictures[step] = order.samples[0].file.rpartition("/")[2]
        return order

    pictures, plan_order = {}, TrainingPlan.order
    monkeypatch.setattr(TrainingPlan, "order", note_first_picture)
    spoil_losses(monkeypatch.setattr, range(3, 6))
    assert main(command(data, tmp_path, {"train.max_bad_steps": 3})) == 1
    expected = f"step 4, where the loss roi_box was not finite on {pictures[3]}."
    assert expected in capsys.readouterr().err and expected in (tmp_path / "train.log").read_text()
    assert read_model(tmp_path / "last.safetensors").card.origin.step == 3
    monkeypatch.undo()
    assert main(command(data, tmp_path)) == 0
    assert progress(tmp_path).skipped_steps == 0


@pytest.mark.parametrize("rate", [1e4, 1e12])
def test_a_rate_that_destroys_the_weights_is_explained(data, tmp_path, capsys, rate):
    changes = {"optim.lr": rate, "optim.warmup_steps": 0, "model.backbone.norm": "frozen"}
    assert main(command(data, tmp_path, changes | {"train.validations": 6})) == 1
    assert "lower optim.lr" in capsys.readouterr().err
    for file in tmp_path.glob("[bl]*.safetensors"):
        read_model(file)  # refuses weights that are not finite


def limit_memory(patch, method, most_images, error):
    def limited(self, images, *rest):
        result = original(self, images, *rest)
        if len(images.sizes) > most_images:
            raise error
        return result

    original = getattr(Detector, method)
    patch.setattr(Detector, method, limited)


def test_out_of_memory_halves_the_micro_batch(data, tmp_path, monkeypatch, capsys):
    error = RuntimeError(
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"
    )
    live = {"model.backbone.norm": "live"}
    assert main(command(data, tmp_path / "asked", live | {"train.micro_batch": 1})) == 0
    limit_memory(monkeypatch, "losses", 1, error)
    assert main(command(data, tmp_path / "forced", live)) == 0
    assert "accumulating over 2 images" in capsys.readouterr().out
    assert largest_gap(tmp_path / "asked", tmp_path / "forced") == 0
    asked, forced = (progress(tmp_path / name).curves["val/loss"] for name in ("asked", "forced"))
    assert dict(forced) == pytest.approx(dict(asked), rel=0.01)
    assert json.loads((tmp_path / "forced/metrics.json").read_text())["images"] == 5


@pytest.mark.parametrize(("method", "saved"), [("first_stage", 3), ("stages", 6)])
def test_out_of_memory_with_one_picture_names_a_key(
    data, unbroken, tmp_path, monkeypatch, capsys, method, saved
):
    """In a step, and in validation."""
    error = torch.OutOfMemoryError("CUDA out of memory")
    before_step(monkeypatch.setattr, 4, lambda *_: limit_memory(monkeypatch, method, 0, error))
    assert main(command(data, tmp_path)) == 1
    assert "model.input.short_side" in capsys.readouterr().err
    assert progress(tmp_path).step == saved
    monkeypatch.undo()
    assert_resumes_exactly(data, tmp_path, unbroken)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["resume.safetensors", "last.safetensors", "report.html"])
def test_a_full_disk_is_named_and_spoils_no_file(
    data, unbroken, tmp_path, monkeypatch, capsys, name
):
    scratch = tmp_path / f".{name}.partial"
    before_step(monkeypatch.setattr, 4, lambda *_: scratch.symlink_to("/dev/full"))
    assert main(command(data, tmp_path)) == 1
    assert f"{name}: No space left on device" in capsys.readouterr().err
    assert progress(tmp_path).step >= 3 and not scratch.is_symlink()
    read_model(tmp_path / "last.safetensors")
    monkeypatch.undo()
    assert_resumes_exactly(data, tmp_path, unbroken)


def fill_disk_at(step):
    """From then on the kernel lets no file pass 8 kB, which the event file has done already."""
    before_step(setattr, step, lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000)))


def test_a_disk_that_fills_under_tensorboard_is_named(data, tmp_path):
    job = Job(command(data, tmp_path, EVERY_STEP), partial(fill_disk_at, 4))
    assert job.wait() == 1
    assert f"Error: Cannot use {tmp_path}" in job.output and "Traceback" not in job.output
    assert progress(tmp_path).step == 4
    assert main(command(data, tmp_path)) == 0
    assert logged_steps(tmp_path) == [1, 2, 3, 4, 5, 6]


def kill_a_worker_at(step):
    def kill(*_):
        worker = multiprocessing.active_children()[0]
        worker.kill()
        worker.join()

    before_step(setattr, step, kill)


def test_a_dead_worker_is_named(data, tmp_path):
    words = command(data, tmp_path, EVERY_STEP | {"data.workers": 2, "train.steps": 12})
    job = Job(words, partial(kill_a_worker_at, 2))
    assert job.wait() == 1
    assert "A loader worker died" in job.output and "Traceback" not in job.output
    assert progress(tmp_path).step >= 2
    assert main([*words, "data.workers=0"]) == 0


def test_too_little_shared_memory_names_the_flag(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("frcnn.data.loader.SHARED_MEMORY", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    assert main(command(data, tmp_path, {"data.workers": 2})) == 1
    assert "--shm-size" in capsys.readouterr().err


def test_a_training_picture_that_goes_bad_is_skipped_and_counted(
    tmp_path, monkeypatch, stop, capsys
):
    data, changes = write_data(tmp_path / "data"), {"train.batch_size": 5}
    picture = data / "train/train_00003.jpg"
    before_step(monkeypatch.setattr, 1, lambda *_: picture.write_bytes(picture.read_bytes()[:700]))
    stop(command(data, tmp_path / "run", changes), 4)
    assert f"{picture} can no longer be read" in capsys.readouterr().out
    state = progress(tmp_path / "run")
    assert (state.skipped_images, state.skipped_steps) == (1, 0)  # once in the second epoch
    assert main(command(data, tmp_path / "run", changes)) == 0
    assert "Skipped in all: 0 updates, 1 unreadable" in capsys.readouterr().out


def test_when_all_pictures_vanish_the_run_ends(unbroken, tmp_path, monkeypatch, capsys):
    data = write_data(tmp_path / "data")
    before_step(monkeypatch.setattr, 3, lambda *_: data.rename(tmp_path / "away"))
    assert main(command(data, tmp_path / "run")) == 1
    assert "could be read" in capsys.readouterr().err
    monkeypatch.undo()
    assert_resumes_exactly(tmp_path / "away", tmp_path / "run", unbroken)


def test_a_validation_picture_that_goes_bad_is_named_and_costs_no_training(
    data, unbroken, tmp_path, monkeypatch, capsys
):
    picture = write_data(tmp_path / "data") / "val/val_00002.jpg"
    before_step(monkeypatch.setattr, 1, lambda *_: picture.unlink())
    assert main(command(tmp_path / "data", tmp_path / "run")) == 1
    assert str(picture) in capsys.readouterr().err
    assert progress(tmp_path / "run").step == 3
    assert_resumes_exactly(data, tmp_path / "run", unbroken)


def test_a_crash_reaches_the_log(data, tmp_path, monkeypatch):
    monkeypatch.setattr(Board, "scalars", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(command(data, tmp_path))
    assert "ZeroDivisionError" in (tmp_path / "train.log").read_text()
