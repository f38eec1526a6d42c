"""What is wrong with a data set, gathered so that one run reports all of it."""

import os
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from frcnn.errors import UserError


class Problem(NamedTuple):
    file: str
    severity: Literal["error", "warning"]  # an error stops training and scoring
    message: str

    def __str__(self) -> str:
        return f"{self.file}: {self.message}"


class BadFile(UserError):
    """A file that cannot be used at all."""

    def __init__(self, file: object, message: str) -> None:
        super().__init__(str(file), message)  # as arguments, so that it survives pickling
        self.problem = error(file, message)

    def __str__(self) -> str:
        return str(self.problem)


def error(file: object, message: str) -> Problem:
    return Problem(str(file), "error", message)


def warning(file: object, message: str) -> Problem:
    return Problem(str(file), "warning", message)


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith(("x", "s")) else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def listed(items: Sequence[object], most: int = 5, separator: str = ", ") -> str:
    """The first few items, and how many more there are."""
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*map(str, items[:most]), *rest])


def left_out(folder: str, files: Sequence[str], reason: str) -> list[Problem]:
    """A warning for each file, or one for the folder where they are many."""
    if len(files) <= 50:
        return [warning(file, f"is {reason}, so it is left out.") for file in files]
    return [left_out_together(folder, files, reason)]


def left_out_together(folder: str, files: Sequence[str], reason: str) -> Problem:
    names = listed([os.path.basename(file) for file in files])
    return warning(folder, f"{counted(len(files), 'file')} left out, being {reason}: {names}.")


def bulleted(problems: Sequence[Problem], most: int) -> str:
    return "\n  " + listed(problems, most, "\n  ")


def raise_errors(problems: Iterable[Problem]) -> None:
    if errors := [problem for problem in dict.fromkeys(problems) if problem.severity == "error"]:
        raise UserError(
            f"The data has {counted(len(errors), 'error')}:{bulleted(errors, 10)}\n"
            "`frcnn check data.root=...` lists every problem."
        )
