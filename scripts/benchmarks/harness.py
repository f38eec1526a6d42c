"""What every benchmark shares: its settings, its rows, and fair ways to time things."""

import functools
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

Job = Callable[[], object]
MEGABYTE = 2**20


class Settings(NamedTuple):
    device: str = "cpu"
    data: Path | None = None  # a folder with real pictures; without one they are generated
    quick: bool = False  # small inputs and few rounds: shows that it runs, not how fast


class Row(NamedTuple):
    """One cost, such as seconds or megabytes, beside the peer's. Less is better."""

    name: str
    unit: str
    ours: float
    peer: float | None = None
    peer_name: str = ""

    @property
    def ratio(self) -> float | None:
        """How many times faster, or smaller, we are."""
        return self.peer / self.ours if self.peer and self.ours else None


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak: on the GPU if the job used one, else the process's resident size


def interleaved(*jobs: Job, rounds: int = 5, warmup: int = 1) -> list[float]:
    """Each job's median seconds. They take turns, so that a busy spell slows them alike."""
    return _medians([functools.partial(_seconds, job) for job in jobs], rounds, warmup)


def interleaved_apart(*builders: Callable[[], Job], rounds: int = 5, warmup: int = 1) -> list[Cost]:
    """The same, with each job built and run in a fresh process of its own.

    A builder is a module's function, or a `functools.partial` of one. Building is not timed.
    """
    with ExitStack() as stack:
        pools = [stack.enter_context(_fresh_process()) for _ in builders]
        for building in [pool.submit(_build, b) for pool, b in zip(pools, builders, strict=True)]:
            building.result()
        seconds = _medians([functools.partial(_time_in, pool) for pool in pools], rounds, warmup)
        peaks = [pool.submit(_peak_megabytes).result() for pool in pools]
    return [Cost(*pair) for pair in zip(seconds, peaks, strict=True)]


def in_fresh_process(job: Job) -> Cost:
    """The cost of one cold call of a module's function, or of a `functools.partial` of one."""
    with _fresh_process() as pool:
        return Cost(pool.submit(_seconds, job).result(), pool.submit(_peak_megabytes).result())


def _medians(timers: list[Callable[[], float]], rounds: int, warmup: int) -> list[float]:
    turns = [[timer() for timer in timers] for _ in range(warmup + rounds)]
    return [statistics.median(times) for times in zip(*turns[warmup:], strict=True)]


def _seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    if _uses_gpu():
        sys.modules["torch"].cuda.synchronize()
    return time.perf_counter() - start


def _uses_gpu() -> bool:
    # Importing torch here would count against the jobs that do without it.
    return "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized()


def _peak_megabytes() -> float:
    if _uses_gpu():
        return float(sys.modules["torch"].cuda.max_memory_allocated() / MEGABYTE)
    if sys.platform == "linux":  # where getrusage would start from the parent's peak
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / MEGABYTE
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MEGABYTE


def _fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


_built: list[Job] = []  # in a job's own process, that job


def _build(builder: Callable[[], Job]) -> None:
    _built.append(builder())


def _time_built() -> float:
    return _seconds(_built[0])


def _time_in(pool: ProcessPoolExecutor) -> float:
    return pool.submit(_time_built).result()
