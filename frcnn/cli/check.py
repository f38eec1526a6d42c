"""Find every problem in a data set, and show what it holds.

frcnn check data.root=DIR   writes check.json and report.html; the status is 1 if there are errors
"""

from typing import TYPE_CHECKING

from frcnn.cli.outputs import unused_output
from frcnn.config.model import ModelConfig
from frcnn.config.run import DataConfig
from frcnn.config.section import PathText, Section
from frcnn.errors import UserError

if TYPE_CHECKING:
    from frcnn.annotations import Annotations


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
            checked = check_dataset(dataset, options.data, bar.advance)
    write_check(output, root, checked, {"Standard": ModelConfig(), **_fitted(root, checked.splits)})
    return int(any(problem.severity == "error" for problem in checked.problems))


def _fitted(root: str, splits: "list[Annotations]") -> dict[str, ModelConfig]:
    """What training would fit to the first split. Asking which device is here would need torch."""
    from frcnn.data.box_checks import trainable_boxes
    from frcnn.data.selection import subset
    from frcnn.recipe.choices import Choices
    from frcnn.recipe.fit import fit
    from frcnn.recipe.tiers import Machine

    if not splits or not len(trainable_boxes(splits[0])[0]):
        return {}
    train = subset(splits[0], (splits[0].sizes.max(1) > 1).nonzero()[0])
    models = {}
    for device in ("CPU", "GPU"):
        choices = Choices({"data.root": root}, quiet=True)
        fit(choices, train, Machine(on_gpu=device == "GPU", cores=1), None)
        models[f"Fitted for a {device}"] = choices.config.model
    return models
