"""The flags of a command, and its --help."""

import argparse
import json
from collections.abc import Mapping
from typing import Any, Literal, NoReturn, get_args, get_origin

import msgspec

from frcnn.config.section import Section, Tree
from frcnn.errors import UserError


class Parser(argparse.ArgumentParser):
    """Takes key=value words and -m, in any order."""

    def __init__(self, command: str, description: str | None, listing: str) -> None:
        super().__init__(
            prog=f"frcnn {command}",
            usage="%(prog)s [options] [key=value ...]",
            description=description,
            epilog=listing.replace("%(", "%%("),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.add_argument("words", nargs="*", help=argparse.SUPPRESS)
        self.add_argument(
            "-m", "--multirun", action="store_true", help="run once for each value of key=a,b,c"
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. Settings are written key=value; see {self.prog} --help.")


def defaults(kind: type[Section]) -> Tree:
    """The default of each field; msgspec.NODEFAULT where one must be given."""
    return {
        field.name: field.default
        if field.default_factory is msgspec.NODEFAULT
        else field.default_factory()
        for field in msgspec.structs.fields(kind)
    }


def key_listing(values: Mapping[str, Any], types: Tree) -> str:
    lines = ["keys, with their defaults:"]
    for key, value in values.items():
        kind = types.get(key)
        choices = (
            f"  ({', '.join(map(str, get_args(kind)))})" if get_origin(kind) is Literal else ""
        )
        folder = "  (a new folder, runs/<time>)" if (key, value) == ("output", None) else ""
        lines.append(f"  {key}{_shown(value)}{choices}{folder}")
    return "\n".join(lines)


def _shown(value: Any) -> str:
    if value is msgspec.NODEFAULT:
        return "  (required)"
    if value is msgspec.UNSET:
        return "  (optional)"
    if value == {}:
        return ".*  (changes the model's stored settings, as in model.test.flip=true)"
    return "=" + (value if isinstance(value, str) else json.dumps(value, separators=(",", ":")))
