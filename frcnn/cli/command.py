"""Running a command that is a module with `Options` and `run(options)`.

The module's docstring is its help. `POSITIONAL`, if there is one, names the key that may be given
without `key=`. A field `model` receives the model.* keys as a nested dict.
"""

from collections.abc import Sequence
from types import ModuleType

import msgspec

from frcnn.cli.arguments import Parser, defaults, key_listing
from frcnn.cli.overrides import read_overrides
from frcnn.cli.runs import run_all
from frcnn.config.model import ModelConfig
from frcnn.config.section import Section, Tree, flatten, key_types, nest, parse, to_flat
from frcnn.errors import UserError


def run_command(name: str, module: ModuleType, argv: Sequence[str]) -> int:
    types = key_types(module.Options)
    values = flatten(
        {
            key: to_flat(value) if isinstance(value, Section) else value
            for key, value in defaults(module.Options).items()
        }
    )
    values = {key: values.get(key, {}) for key in types}
    flags = Parser(name, module.__doc__, key_listing(values, types)).parse_intermixed_args(argv)
    words = flags.words
    if positional := getattr(module, "POSITIONAL", None):
        words = [word if "=" in word else f"{positional}={word}" for word in words]
    if types.pop("model", None):
        types |= key_types(ModelConfig, "model.")

    runs = read_overrides(words, types, flags.multirun)
    for key, value in values.items():
        if value is msgspec.NODEFAULT and key not in runs[0]:
            raise UserError(f"{key}=... is required; see frcnn {name} --help.")
    options = [_options(module.Options, run) for run in runs]
    if values.get("output", "") is not None:
        return next(filter(None, map(module.run, options)), 0)

    def start(number: int, folder: str, _: str) -> int | None:
        return module.run(msgspec.structs.replace(options[number], output=folder))

    return run_all(runs, runs[0].get("output"), flags.multirun, start)


def _options(kind: type[Section], run: Tree) -> Section:
    model = {key: value for key, value in run.items() if key.startswith("model.")}
    return parse(kind, {key: run[key] for key in run if key not in model} | nest(model))
