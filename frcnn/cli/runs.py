"""Giving each run its folder, and carrying out one run or a sweep."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from frcnn.cli.launch import is_first_rank
from frcnn.config.section import Tree

log = logging.getLogger(__name__)


def run_all(
    runs: Sequence[Tree],
    output: str | None,
    multirun: bool,
    start: Callable[[int, str, str], int | None],
) -> int:
    """Call `start(number, the run's folder, the command's folder)` until a run does not succeed."""
    with nullcontext(output) if output else _new_folder() as root:
        if not multirun:
            return start(0, root, root) or 0
        swept = [key for key in runs[0] if any(run[key] != runs[0][key] for run in runs)]
        for number, run in enumerate(runs):
            folder = str(Path(root, str(number)))
            values = " ".join(f"{key}={run[key]}" for key in swept)
            log.info("Run %d of %d, in %s: %s", number + 1, len(runs), folder, values)
            if status := start(number, folder, root):
                return status
    return 0


@contextmanager
def _new_folder() -> Iterator[str]:
    """Make runs/<time> at once, so that commands started in the same second do not share it."""
    stem = time.strftime("runs/%Y-%m-%d_%H-%M-%S")
    if not is_first_rank():
        yield stem  # unused: every rank takes the first one's folder
        return
    for attempt in itertools.count(1):
        folder = Path(stem if attempt == 1 else f"{stem}_{attempt}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    try:
        yield str(folder)
    finally:
        with suppress(OSError):
            folder.rmdir()  # only if nothing was written
