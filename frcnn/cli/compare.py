"""Set runs side by side, and say whether their difference in AP is real.

frcnn compare runs=[RUN_A,RUN_B]   each is set against the first
frcnn compare runs=SWEEP           the folder of a multirun
"""

from pathlib import Path

from frcnn.cli.outputs import unused_output
from frcnn.config.section import PathText, Section


class Options(Section, frozen=True):
    runs: tuple[PathText, ...]
    output: PathText | None = None


def run(options: Options) -> None:
    from frcnn.report.comparison import COMPARISON_FILE, compare, write_comparison

    output = unused_output(options.output, COMPARISON_FILE, "report.html")
    write_comparison(output, compare([Path(folder) for folder in options.runs]))
