"""Kill a training run again and again, and check that it ends as an unbroken run does.

    scripts/run python scripts/kill_test.py [--kills 50] [--seed 0]

The run has a tiny model, a loader worker, and a save after every step. SIGKILL goes to its whole
process group: two times in three at a random moment, else part of the way through writing a file.
"""

import argparse
import itertools
import logging
import os
import random
import signal
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from frcnn.model_file import read_model
from tests.engine import runs
from tests.engine.jobs import Job

STEPS_A_KILL = 3  # no start gets further than this, so the run outlasts the kills
LONGEST_WAIT = 0.15  # seconds


class Kill(NamedTuple):
    saved_step: int
    during_save: bool


def kill_repeatedly(scratch: Path, kills: int, seed: int) -> list[Kill]:
    data, rng = runs.write_data(scratch / "data"), random.Random(seed)
    steps = STEPS_A_KILL * kills + 1
    keys = runs.EVERY_STEP | {"train.steps": steps, "train.validations": kills, "data.workers": 1}
    whole, broken = scratch / "whole", scratch / "broken"
    _finish(Job(runs.command(data, whole, keys)), 0)

    history = [Kill(0, False)]
    for number in range(kills):
        if number % 3 == 1:
            killer = partial(_die_while_writing, rng.randrange(2), rng.random())
        else:
            killer = partial(_die_after, rng.uniform(0, LONGEST_WAIT))
        saved, started = history[-1].saved_step, time.time()
        arm = partial(_arm, killer, saved + rng.randrange(STEPS_A_KILL), saved + STEPS_A_KILL)
        _finish(Job(runs.command(data, broken, keys), arm), 137)
        history.append(_inspect(broken, started))
        assert history[-1].saved_step >= history[-2].saved_step, "Saved work was lost."

    _finish(Job(runs.command(data, broken, keys)), 0)
    for name in ("resume.safetensors", "best.safetensors", "last.safetensors"):
        assert runs.largest_gap(whole, broken, name) == 0, f"{name} differs."
    assert runs.logged_steps(broken) == list(range(1, steps + 1))
    assert runs.logged_steps(broken, "val/AP") == runs.logged_steps(whole, "val/AP")
    return history[1:]


def _finish(job: Job, status: int) -> None:
    assert job.wait() == status, job.output


def _inspect(folder: Path, since: float) -> Kill:
    for file in folder.glob("[bl]*.safetensors"):
        read_model(file)
    step = runs.progress(folder).step if (folder / "resume.safetensors").exists() else 0
    cut_short = [file for file in folder.glob(".*.partial") if file.stat().st_mtime >= since]
    return Kill(step, bool(cut_short))


def _arm(killer: partial, first_step: int, last_step: int) -> None:
    """Starting from a step lets the run advance, however slow the machine is."""
    runs.before_step(setattr, first_step, lambda *_: killer())
    runs.before_step(setattr, last_step, _die)


def _die(*_: object) -> None:
    os.killpg(0, signal.SIGKILL)


def _die_after(seconds: float) -> None:
    threading.Timer(seconds, _die).start()


def _die_while_writing(file_number: int, share: float) -> None:
    files, write = itertools.count(), Path.write_bytes

    def write_or_die(path: Path, content: bytes) -> int:
        if next(files) == file_number:
            write(path, content[: int(share * len(content))])
            _die()
        return write(path, content)

    Path.write_bytes = write_or_die


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it announces every purge
    with tempfile.TemporaryDirectory() as scratch:
        kills = kill_repeatedly(Path(scratch), flags.kills, flags.seed)
    print("Saved step after each kill:", *(kill.saved_step for kill in kills))
    print(
        f"{len(kills)} kills, {sum(kill.during_save for kill in kills)} of which left a "
        "half-written file. The run resumed each time, and ended on the unbroken run's weights."
    )


if __name__ == "__main__":
    main()
