"""How this process was started, and the command that would start it again."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def shell_command(command: str, words: Sequence[str]) -> str:
    script = sys.argv[0]
    is_script = Path(script).name == f"{command}.py"
    program = [script] if is_script else ["-m", "frcnn", command]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return shlex.join([*_torchrun(), *program, *words])
    if Path(script).name == "frcnn":
        return shlex.join([script, command, *words])
    # The full path, because the environment may not be the active one in the user's shell.
    return shlex.join([sys.executable, *program, *words])


def _torchrun() -> list[str]:
    beside_python = Path(sys.executable).with_name("torchrun")
    words = [str(beside_python) if beside_python.exists() else "torchrun"]
    flags = {"--nproc-per-node": "LOCAL_WORLD_SIZE"}
    if os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
        flags |= {
            "--nnodes": "GROUP_WORLD_SIZE",
            "--node-rank": "GROUP_RANK",
            "--master-addr": "MASTER_ADDR",
            "--master-port": "MASTER_PORT",
        }
    for flag, variable in flags.items():
        words += [flag, os.environ[variable]]
    return words
