"""Checks the GPU path in under 8 minutes, with no network and no data, and writes one JSON file.

python scripts/gpu_check.py
python scripts/gpu_check.py device=cuda:1 output=second.json
python scripts/gpu_check.py minutes=20    for a small GPU, or few cores to compile on
python scripts/gpu_check.py device=cpu    at reduced size and with no time limit
"""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # a script sees only its own folder

import torch  # noqa: E402

from frcnn.cli.messages import show_error  # noqa: E402
from frcnn.cli.overrides import read_overrides  # noqa: E402
from frcnn.devices import choose_device, usable_cores  # noqa: E402
from frcnn.errors import UserError  # noqa: E402
from frcnn.files import write_atomically  # noqa: E402
from frcnn.report.terminal import console, print_table  # noqa: E402
from scripts.gpu_parts import checks, timings  # noqa: E402

KEYS = {"device": str, "output": str, "minutes": float}
PART_COMMAND = sys.executable, "-m", "scripts.gpu_parts"
USUAL_MINUTES = 7.7
SHARE_FOR_CHECKS = 0.55  # of the time; the timings get the rest
LOG_LINES = 60


class Running:
    """One part in a process group of its own, so that its crash or hang harms no other."""

    def __init__(self, name: str, device: torch.device, scratch: Path) -> None:
        self.folder, self.start = Path(tempfile.mkdtemp(dir=scratch)), time.monotonic()
        # Each part's "cuda" is the chosen GPU, also in the tests.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpu = visible.split(",")[device.index or 0] if visible else str(device.index)
        chosen = {"CUDA_VISIBLE_DEVICES": gpu if device.type == "cuda" else ""}
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [*PART_COMMAND, name, device.type, self.folder],
                cwd=ROOT,
                env=os.environ | chosen | {"HF_HUB_OFFLINE": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def end(self) -> dict[str, Any]:
        """Its outcome, its figures so far, and the end of its output unless it passed."""
        status = {0: "passed", None: "out of time"}.get(self.process.poll(), "failed")
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        outcome = {"status": status, "seconds": round(time.monotonic() - self.start, 1)}
        with suppress(FileNotFoundError):
            outcome |= json.loads((self.folder / "figures.json").read_text())
        lines = (self.folder / "log").read_text(errors="replace").splitlines()
        return outcome if status == "passed" else outcome | {"log": lines[-LOG_LINES:]}


def run_parts(
    names: list[str], at_once: int, deadline: float, device: torch.device
) -> dict[str, dict[str, Any]]:
    outcomes: dict[str, dict[str, Any]] = {name: {"status": "out of time"} for name in names}
    waiting, running = list(names), {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            while (waiting or running) and time.monotonic() < deadline:
                while waiting and len(running) < at_once:
                    name = waiting.pop(0)
                    running[name] = Running(name, device, Path(scratch))
                time.sleep(0.2)
                for name in [n for n, part in running.items() if part.process.poll() is not None]:
                    outcomes[name] = running.pop(name).end()
                    console.print(f"{name}: {outcomes[name]['status']}")
        finally:
            outcomes |= {name: part.end() for name, part in running.items()}
    return outcomes


def check(device: torch.device, output: Path, minutes: float) -> int:
    if output.exists():
        raise UserError(f"{output} exists already. Give another name with output=FILE.")
    start, seconds, on_gpu = time.monotonic(), 60 * minutes, device.type == "cuda"
    parts: dict[str, dict[str, Any]] = {}
    report = {
        "device": torch.cuda.get_device_name(device) if on_gpu else "CPU, at reduced size",
        "cores": usable_cores(),
        "torch": torch.__version__,
        "parts": parts,
    }
    # The checks share the machine. Then each timing has it alone.
    rounds = [
        (checks(device.type), max(1, usable_cores() // 2), SHARE_FOR_CHECKS),
        (timings(device.type), 1, 1),
    ]
    for names, at_once, share in rounds:
        parts |= run_parts(list(names), at_once, start + share * seconds, device)
        write_atomically(output, json.dumps(report, indent=1))
    rows = [(name, p["status"], p.get("seconds"), p.get("summary")) for name, p in parts.items()]
    print_table(str(report["device"]), ["part", "status", "seconds", "result"], rows)
    console.print(f"Wrote {output}")
    return 0 if all(part["status"] == "passed" for part in parts.values()) else 1


def main(words: list[str]) -> int:
    if {"-h", "--help"} & set(words):
        console.print(__doc__)
        return 0
    try:
        (given,) = read_overrides(words, KEYS, False)
        device = choose_device(given.get("device", "cuda"))
        minutes = given.get("minutes", USUAL_MINUTES if device.type == "cuda" else math.inf)
        return check(device, Path(given.get("output", "gpu_check.json")), minutes)
    except UserError as error:
        show_error(str(error))
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
