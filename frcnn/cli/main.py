"""The `frcnn` program: it picks the command, and turns a user's mistake into a few lines."""

import importlib
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from frcnn import __version__
from frcnn.cli.command import run_command
from frcnn.cli.messages import logging_to_terminal, show_error
from frcnn.cli.overrides import require_known
from frcnn.errors import UserError

COMMANDS = ("train", "evaluate", "check", "predict", "export", "convert", "compare", "download")
_EXPORT_EXTRA = ("onnx", "onnxruntime", "onnxscript")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        with logging_to_terminal():
            return _dispatch(sys.argv[1:] if argv is None else argv)
    except (UserError, OSError) as error:
        show_error(str(error))
    except ModuleNotFoundError as error:
        if error.name not in _EXPORT_EXTRA:
            raise
        show_error(f"This needs the export extra: pip install {' '.join(_EXPORT_EXTRA)}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    return 1


def _dispatch(argv: Sequence[str]) -> int:
    name, *rest = argv or ["--help"]
    if name in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if name == "--version":
        print(f"frcnn {__version__}")
        return 0
    require_known("command", name, COMMANDS)
    module = _module(name)
    return module.main(rest) if name == "train" else run_command(name, module, rest)


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"frcnn.cli.{name}")


def _overview() -> str:
    lines = ["usage: frcnn COMMAND [key=value ...]", "", "commands:"]
    for name in COMMANDS:
        summary = (_module(name).__doc__ or "").partition("\n")[0]
        lines.append(f"  {name:<10}{summary}")
    return "\n".join([*lines, "", "frcnn COMMAND --help lists a command's keys."])
