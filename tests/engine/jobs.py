"""Commands in process groups of their own, forked from a server that has imported torch once."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from frcnn.cli.main import main
from tests.engine.runs import before_step

PATIENCE = 300  # seconds; only a hang takes this long
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["frcnn.cli.train", "frcnn.engine.train", "hydra", "pytest", "torch._dynamo", __name__]
)


class Job:
    """Runs `prepare()` and then `program(words)`. Both must be functions that a module names."""

    def __init__(
        self,
        words: Any,
        prepare: Callable[[], object] | None = None,
        environment: dict[str, str] | None = None,
        program: Callable[[Any], int | None] = main,
    ) -> None:
        descriptor, self._file = tempfile.mkstemp()
        os.close(descriptor)
        self.output = ""
        arguments = program, words, prepare, environment or {}, self._file
        self.process = _SERVER.Process(target=_run, args=arguments)
        self.process.start()

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def wait(self, patience: float | None = PATIENCE) -> int:
        """The exit status as a shell gives it. Nothing of the group is left running."""
        self.process.join(patience)
        status = self.process.exitcode
        self.signal(signal.SIGKILL)
        self.output = Path(self._file).read_text()
        os.unlink(self._file)
        assert status is not None, f"The job hangs:\n{self.output}"
        return 128 - status if status < 0 else status


def _run(program, words, prepare, environment, file):
    os.setsid()
    os.environ.update(environment)
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    multiprocessing.set_start_method(None, force=True)  # loader workers start as they usually do
    torch.set_num_threads(1)
    if prepare:
        prepare()
    sys.exit(program(words))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_ranks(words, *prepares, program=main) -> list[Job]:
    """One rank for each of `prepares`, in the environment that torchrun gives."""
    count = str(len(prepares))
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1"}
    shared["MASTER_PORT"] = str(free_port())
    return [
        Job(words, prepare, shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)), program)
        for rank, prepare in enumerate(prepares)
    ]


def statuses(jobs: Sequence[Job]) -> list[int]:
    return [job.wait() for job in jobs]


def signal_group_at(step: int, number: int) -> None:
    """As `prepare`: the whole group gets the signal once `step` steps are made."""
    before_step(setattr, step, lambda *_: os.killpg(0, number))
