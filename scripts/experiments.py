"""Running `frcnn` as a user would, for the scripts that measure accuracy."""

import json
import subprocess
import sys
import time
from pathlib import Path


def frcnn(command: str, output: Path, *overrides: str) -> float:
    """The command's wall time in seconds."""
    start = time.monotonic()
    arguments = [sys.executable, "-m", "frcnn", command, *overrides, f"output={output}"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.monotonic() - start


def scores(output: Path) -> tuple[float, float]:
    """AP and AP50."""
    coco = json.loads((output / "metrics.json").read_text("utf-8"))["coco"]
    return coco["AP"], coco["AP50"]
