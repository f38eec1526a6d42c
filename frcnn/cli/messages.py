"""Showing the log and errors on the terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from frcnn.cli.launch import is_first_rank


class _ConsoleHandler(logging.Handler):
    """Prints through the progress bar's console, which keeps the bar below the lines."""

    def emit(self, record: logging.LogRecord) -> None:
        from rich.text import Text

        from frcnn.report.terminal import console, plain

        line = Text()
        if record.levelno >= logging.WARNING:
            colour = "yellow" if record.levelno == logging.WARNING else "red"
            line.append(f"{record.levelname.capitalize()}: ", colour)
        try:
            console.print(line.append(plain(self.format(record))), soft_wrap=True)
        except OSError:
            self.handleError(record)  # a closed terminal must not end a run


@contextmanager
def logging_to_terminal() -> Iterator[None]:
    """Show our own messages and other libraries' warnings; on later ranks, errors alone."""
    handler = _ConsoleHandler(logging.INFO if is_first_rank() else logging.ERROR)
    logging.getLogger("frcnn").setLevel(logging.INFO)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


def show_error(message: str) -> None:
    from frcnn.report.terminal import plain

    print(f"Error: {plain(message)}", file=sys.stderr)
