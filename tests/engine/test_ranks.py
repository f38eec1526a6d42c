"""Several ranks, over Gloo."""

import json
import multiprocessing
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed import run as torchrun

import frcnn.engine.evaluate
from frcnn.cli.main import main
from frcnn.config.run import RunConfig
from frcnn.config.section import parse
from frcnn.data.batch_plan import TrainingPlan
from frcnn.data.dataset import load_dataset
from frcnn.data.loader import make_batch
from frcnn.engine.distributed import _SumOverRanks, join_job
from frcnn.engine.step import TrainingStep
from frcnn.engine.validation import Validation
from frcnn.errors import UserError
from frcnn.models.detector import Detector
from frcnn.models.norms import Norm
from tests.engine.jobs import Job, free_port, signal_group_at, start_ranks, statuses
from tests.engine.runs import (
    EVERY_STEP,
    TINY,
    before_step,
    command,
    largest_gap,
    logged_steps,
    progress,
    spoil_losses,
    write_data,
)

FROZEN = {"model.backbone.norm": "frozen", "model.backbone.frozen_stride": 4}
HALVES = {"train.micro_batch": 2}


@pytest.fixture(scope="module")
def in_halves(data, tmp_path_factory):
    """A run that does two ranks' very sums, one after the other. Like them, it has one thread."""
    folder, threads = tmp_path_factory.mktemp("in_halves"), torch.get_num_threads()
    torch.set_num_threads(1)
    assert main(command(data, folder, HALVES)) == 0
    yield folder
    torch.set_num_threads(threads)


def gradients(data, changes):
    """In float64, where rounding cannot change which proposals are kept."""
    config, ranks = parse(RunConfig, TINY | changes), join_job("cpu")
    split = load_dataset(data).select("train")
    torch.manual_seed(0)
    step = TrainingStep(Detector(config.model, len(split.classes)).double(), config, ranks)
    share = ranks.share_of(config.train.batch_size)
    terms = step.gradients(make_batch(TrainingPlan(split, config).order(0, share)))
    return {"gradients": step.optimiser.gradients} | {n: t.clone() for n, t in terms.items()}


def write_gradients(arguments):
    data, changes, folder = arguments
    save_file(gradients(data, changes), folder / os.environ["RANK"])


@pytest.mark.parametrize(("changes", "count"), [({}, 2), (FROZEN, 3)])
def test_ranks_and_accumulation_give_the_gradients_of_one_batch(data, tmp_path, changes, count):
    jobs = start_ranks((data, changes, tmp_path), *[None] * count, program=write_gradients)
    assert statuses(jobs) == [0] * count
    whole = gradients(data, changes)
    assert whole["gradients"].norm() > 0.1
    accumulated = [gradients(data, changes | {"train.micro_batch": size}) for size in (2, 3)]
    for other in [*accumulated, *(load_file(tmp_path / str(rank)) for rank in range(count))]:
        torch.testing.assert_close(other, whole, rtol=1e-9, atol=1e-11)


def compare_norms(_):
    """Two ranks with halves of a batch against torch's batch norm over all of it."""
    ranks = join_job("cpu")
    torch.manual_seed(0)
    whole, weights = torch.randn(2, 6, 3, 4, 4, dtype=torch.float64)
    share = ranks.share_of(6)
    mine, norm = whole[share].clone().requires_grad_(), Norm("sync", 3).double()
    norm.sum_over_ranks = _SumOverRanks.apply
    (norm(mine) * weights[share]).sum().backward()
    oracle = torch.nn.BatchNorm2d(3).double()
    (oracle(whole.requires_grad_()) * weights).sum().backward()
    torch.testing.assert_close(mine.grad, whole.grad[share])
    torch.testing.assert_close(norm.running_var, oracle.running_var)


def test_pooled_statistics_equal_those_of_the_whole_batch():
    assert statuses(start_ranks((), None, None, program=compare_norms)) == [0, 0]


def score_in_batches_of(images):
    frcnn.engine.evaluate.MOST_IMAGES = images


def test_a_score_depends_on_neither_ranks_nor_batches(data, unbroken, tmp_path):
    def score(ranks, batch):
        output = tmp_path / f"{ranks}-{batch}"
        words = [f"checkpoint={unbroken}/last.safetensors", f"data.root={data}", f"output={output}"]
        prepares = [partial(score_in_batches_of, batch)] * ranks
        assert statuses(start_ranks(["evaluate", *words, "device=cpu"], *prepares)) == [0] * ranks
        return [
            json.loads((output / f"{name}.json").read_text()) for name in ("metrics", "detections")
        ]

    metrics, detections = score(1, 2)
    assert metrics["images"] == 5 and metrics["coco"]["AR100"] > 0
    assert score(2, 2) == [metrics, detections]
    in_one_batch, _ = score(2, 16)  # the second rank has nothing to score
    assert in_one_batch["coco"] == pytest.approx(metrics["coco"], abs=1e-3)


def test_a_run_continues_on_another_number_of_ranks_and_workers(data, in_halves, tmp_path, stop):
    words = command(data, tmp_path, HALVES)
    stop(words, 1)
    one_is_signalled = None, partial(signal_group_at, 3, signal.SIGUSR1)
    jobs = start_ranks([*words, "data.workers=1"], *one_is_signalled)
    assert statuses(jobs) == [128 + signal.SIGUSR1] * 2
    assert progress(tmp_path).step == 4 and jobs[1].output == ""
    assert main(words) == 0
    assert largest_gap(tmp_path, in_halves) == 0
    assert logged_steps(tmp_path) == [1, 2, 3, 4, 5, 6]
    starts = json.loads((tmp_path / "run.json").read_text())["starts"]
    assert [start["hardware"]["ranks"] for start in starts] == [1, 2, 1]


def get_no_better_in(folder):
    os.chdir(folder)
    score_in_batches_of(2)
    Validation._figures = lambda *_: {"val/AP": 0.0}


def test_only_the_first_rank_needs_to_see_the_folder(data, in_halves, tmp_path, stop):
    """The best model is from before the restart, so it must reach the other rank too."""
    run, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    elsewhere.mkdir()
    stop(command(data, run, HALVES), 4)
    places = (partial(get_no_better_in, place) for place in (tmp_path, elsewhere))
    assert statuses(start_ranks(command(data, "run"), *places)) == [0, 0]
    assert largest_gap(run, in_halves) == 0
    reported = json.loads((run / "metrics.json").read_text())["coco"]["AP"]
    assert progress(run).best_step == 3 and reported == pytest.approx(progress(run).best_ap)
    assert not list(elsewhere.iterdir())


def test_ranks_that_see_different_data_are_refused(tmp_path):
    write_data(tmp_path / "a/data")
    (write_data(tmp_path / "b/data") / "train/train_00001.jpg").unlink()
    jobs = start_ranks(command("data", "run"), *(partial(os.chdir, tmp_path / n) for n in "ab"))
    assert statuses(jobs) == [1, 1]
    assert "On rank 1: data.root holds other labels or pictures" in jobs[1].output


def test_a_bad_loss_on_one_rank_is_skipped_by_all_and_empty_pictures_hang_none(tmp_path):
    file = write_data(tmp_path / "data", val=0) / "annotations/instances_train.json"
    labels = json.loads(file.read_text())
    file.write_text(json.dumps(labels | {"annotations": labels["annotations"][:1]}))
    words = command(tmp_path / "data", tmp_path / "run")
    jobs = start_ranks(words, None, partial(spoil_losses, setattr, [2]))
    assert statuses(jobs) == [0, 0]
    assert "Skipped step 3, where the loss roi_box" in jobs[0].output
    assert logged_steps(tmp_path / "run") == [1, 2, 4, 5, 6]


def fail_at(step, error):
    def fail(*_):
        raise error

    before_step(setattr, step, fail)


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        (partial(fail_at, 2, UserError("Too hot.")), 1, "Error: On rank 1: Too hot."),
        (partial(fail_at, 2, KeyError("unforeseen")), 1, "KeyError: 'unforeseen'"),
        (partial(signal_group_at, 2, signal.SIGKILL), 137, ""),
    ],
)
def test_a_failing_rank_ends_the_job_with_its_cause(data, tmp_path, fault, status, cause):
    jobs = start_ranks(command(data, tmp_path, EVERY_STEP), None, fault)
    assert statuses(jobs) == [1, status]
    assert "Lost touch with another rank" in jobs[0].output and cause in jobs[1].output
    assert progress(tmp_path).step == 2
    assert main(command(data, tmp_path)) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model.backbone.norm": "sync"}, "needs GPUs"), ({"train.batch_size": 1}, "2 or more")],
)
def test_what_two_cpu_ranks_cannot_do_is_refused_at_the_start(data, tmp_path, changes, message):
    jobs = start_ranks(command(data, tmp_path, changes), None, None)
    assert statuses(jobs) == [1, 1]
    assert message in jobs[0].output and not (tmp_path / "run.json").exists()


def test_two_nodes_on_loopback_write_one_run(data, in_halves, tmp_path):
    script = Path(__file__).parents[2] / "train.py"
    words = [word for word in command(data, "")[1:] if word != "output="]
    flags = f"--nnodes=2 --nproc-per-node=1 --master-addr=127.0.0.1 --master-port={free_port()}"
    nodes = [
        Job(
            [*flags.split(), f"--node-rank={node}", str(script), *words],
            partial(os.chdir, tmp_path),
            {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
            program=torchrun.main,
        )
        for node in (0, 1)
    ]
    assert statuses(nodes) == [0, 0], [node.output for node in nodes]
    (folder,) = (tmp_path / "runs").iterdir()
    assert (folder / "train.log").read_text().count("Finished.") == 1
    assert largest_gap(folder, in_halves) == 0


def launch_a_rank(pipe):
    """The rank kills its launcher, and reports if it is still there some time later."""
    launcher = os.getpid()
    if os.fork() == 0:
        os.setsid()
        join_job("cpu")
        os.kill(launcher, signal.SIGKILL)
        time.sleep(60)
        pipe.send("outlived")
    os.wait()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's death")
def test_a_rank_dies_with_torchrun():
    ours, theirs = multiprocessing.Pipe(duplex=False)
    launcher = Job(theirs, environment={"TORCHELASTIC_RUN_ID": "none"}, program=launch_a_rank)
    theirs.close()
    assert launcher.wait() == 137
    with pytest.raises(EOFError):
        ours.recv()
