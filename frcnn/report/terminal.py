"""Tables and progress bars. Text is shown as typed: nothing is read as markup or emoji codes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.table import Table
from rich.text import Text

console = Console(markup=False, emoji=False, highlight=False)
_CONTROL_CODES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != 10}


def plain(value: object) -> str:
    """A value as a table shows it. Control codes are spelt out, so they cannot drive a terminal."""
    if value is None:
        return "-"
    text = f"{value:.3f}" if isinstance(value, float) else str(value)
    return text.translate(_CONTROL_CODES).encode(errors="backslashreplace").decode()


def say(text: str) -> None:
    """Print a line without breaking it, so that a path or an override can be copied."""
    console.print(plain(text), soft_wrap=True)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Floats get three decimals and None a dash. A log file gets every row on one line."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        table.add_column(Text(plain(column)), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    target = console if console.is_terminal else Console(file=console.file, width=10_000)
    target.print(Text(f"\n{plain(title)}", style="bold"), table)


@dataclass(frozen=True)
class Bar:
    display: Progress
    task: TaskID

    def advance(self, amount: float = 1) -> None:
        self.display.advance(self.task, amount)

    def update(
        self, completed: float | None = None, total: float | None = None, status: str | None = None
    ) -> None:
        """Change whichever are given. `status` is free text at the end of the bar."""
        self.display.update(self.task, completed=completed, total=total)
        if status is not None:
            self.display.update(self.task, status=plain(status))


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        unit = task.fields["unit"]
        return Text(f"{task.speed:.1f} {unit}/s" if task.speed and unit else "")


@contextmanager
def progress(
    description: str,
    total: float | None,
    *,
    unit: str = "images",
    completed: float = 0,
    show: bool = True,
) -> Iterator[Bar]:
    """A bar with the rate (unless `unit` is empty) and the time left; only a terminal shows it."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        _RateColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not (show and console.is_terminal),
    ) as display:
        task = display.add_task(plain(description), total=total, unit=unit, status="")
        display.reset(task, completed=int(completed))
        yield Bar(display, task)
