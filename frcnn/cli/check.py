"""Find every problem in a data set, and show what it holds.

frcnn check data.root=DIR   writes check.json and report.html; the status is 1 if there are errors
"""

from frcnn.cli.outputs import unused_output
from frcnn.config.model import ModelConfig
from frcnn.config.run import DataConfig
from frcnn.config.section import PathText, Section
from frcnn.errors import UserError


class Options(Section, frozen=True):
    data: DataConfig = DataConfig()
    output: PathText | None = None


def run(options: Options) -> int:
    from frcnn.data.check import Checked, check_dataset
    from frcnn.data.dataset import load_dataset
    from frcnn.data.problems import BadFile
    from frcnn.report.check_page import CHECK_FILES, write_check
    from frcnn.report.terminal import progress

    root = options.data.root
    if root is None:
        raise UserError("Name the data to check: frcnn check data.root=FOLDER")
    output = unused_output(options.output, *CHECK_FILES)
    try:
        dataset = load_dataset(root)
    except BadFile as bad:
        checked = Checked([], [bad.problem])
    else:
        with progress("Checking", len(dataset.label_files)) as bar:
            checked = check_dataset(dataset, bar.advance)
    write_check(output, root, checked, {"Standard": ModelConfig()})
    return int(any(problem.severity == "error" for problem in checked.problems))
