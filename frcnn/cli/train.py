"""Train a detector, then score it.

frcnn train                                  generated shapes; nothing is downloaded
frcnn train data.root=DIR                    your VOC, COCO or YOLO folder
frcnn train data.root=DIR train.minutes=10   the whole schedule fits the time given
frcnn train experiment=voc07_vgg16 data.root=VOCdevkit
frcnn train -m optim.lr=1e-4,3e-4 data.root=DIR
frcnn train config=RUN/config.yaml           the same experiment again
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from frcnn.cli.arguments import Parser, key_listing
from frcnn.cli.compose import GROUPS, Library, builtin_folder
from frcnn.cli.launch import shell_command
from frcnn.cli.overrides import read_overrides, require_known
from frcnn.cli.runs import run_all
from frcnn.cli.values import read_stored
from frcnn.config.run import Request, RunConfig
from frcnn.config.section import PathText, Tree, key_types, parse, to_flat
from frcnn.errors import UserError

KEYS = key_types(RunConfig)
FILE_KEYS: Tree = {"config": PathText} | dict.fromkeys(GROUPS, str | None)


def main(argv: Sequence[str]) -> int:
    flags = _parser().parse_intermixed_args(argv)
    library = Library(flags.folders)
    runs = read_overrides(flags.words, KEYS | FILE_KEYS, flags.multirun)
    # Every run is checked before the first starts, and before torch's slow import.
    settings = [_settings(run, library, flags.name) for run in runs]
    given = runs[0].get("output")

    def start(number: int, folder: str, root: str) -> int:
        recipe, typed = (
            {k: v for k, v in part.items() if k != "output"} for part in settings[number]
        )
        command = shell_command("train", argv if given else [*argv, f"output={root}"])
        request = Request(recipe, typed, folder, command)  # starts the clock, before the import
        from frcnn.engine.train import train

        return train(request)

    first_recipe, _ = settings[0]
    return run_all(runs, given or first_recipe.get("output"), flags.multirun, start)


def _settings(run: Tree, library: Library, config_name: str | None) -> tuple[Tree, Tree]:
    """What the YAML files say, and what the command line says."""
    file = _starting_file(run, library, config_name)
    recipe = library.recipe({group: run[group] for group in GROUPS if group in run}, file)
    typed = {key: value for key, value in run.items() if key in KEYS}
    try:
        for key, value in recipe.items():
            require_known("key", key, KEYS)
            recipe[key] = read_stored(key, value, KEYS[key])
        parse(RunConfig, recipe)
    except UserError as error:
        raise UserError(f"In {file or 'the chosen config files'}: {error}") from error
    parse(RunConfig, recipe | typed)
    return recipe, typed


def _starting_file(run: Tree, library: Library, config_name: str | None) -> Path | None:
    if "config" in run:
        if config_name:
            raise UserError("Give either config= or --config-name, not both.")
        return Path(run["config"])
    file = library.find(config_name or "train")
    if file != builtin_folder() / "train.yaml":
        return file
    if library.extra_folders and run.keys().isdisjoint(GROUPS):
        raise UserError(
            f"Nothing is chosen from {library.extra_folders[0]}. "
            "Add --config-name NAME, or a group as in experiment=NAME."
        )
    return None


def _parser() -> Parser:
    groups = [f"  {group}: {', '.join(Library().options(group))}" for group in GROUPS]
    keys = key_listing({"config": None} | to_flat(RunConfig()), KEYS)
    note = "With fit=true, keys that you leave out may be fitted to the data instead."
    parser = Parser("train", __doc__, "\n".join(["groups:", *groups, "", keys, "", note]))
    parser.add_argument(
        *("--config-dir", "--config-path", "-cd", "-cp"),
        dest="folders",
        metavar="DIR",
        action="append",
        default=[],
        type=_folder,
        help="also look for config files and groups here",
    )
    parser.add_argument("--config-name", "-cn", dest="name", help="start from this config file")
    return parser


def _folder(text: str) -> Path:
    folder = Path(os.path.expanduser(text))
    if not folder.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {folder}")
    return folder
