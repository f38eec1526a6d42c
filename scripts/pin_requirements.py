"""Write requirements.txt from the dependencies in pyproject.toml.

Pins that still fit are kept. Arguments go to `uv pip compile`: --upgrade renews them all.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HEADER = "# Generated from pyproject.toml by scripts/pin_requirements.py.\n"
TORCH = """\
torch==2.14.1; platform_machine != 'aarch64'
torchvision==0.29.1; platform_machine != 'aarch64'
torch==2.9.1; platform_machine == 'aarch64'
torchvision==0.24.1; platform_machine == 'aarch64'
"""
# Each build of torch names its own CUDA libraries, so pinning them would rule out the other builds.
CHOSEN_BY_TORCH = ("nvidia-", "cuda-", "triton==")


def main() -> None:
    target = ROOT / "requirements.txt"
    with tempfile.TemporaryDirectory() as scratch:
        constraints, pins = Path(scratch, "torch.txt"), Path(scratch, "pins.txt")
        constraints.write_text(TORCH)
        pins.write_text(target.read_text() if target.exists() else "")
        command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--all-extras"]
        command += ["--universal", "--python-version=3.11", "--no-header", "--no-annotate"]
        command += ["--quiet", f"--constraints={constraints}", f"--output-file={pins}"]
        subprocess.run([*command, *sys.argv[1:]], cwd=ROOT, check=True)
        lines = pins.read_text().splitlines(keepends=True)
    target.write_text(HEADER + "".join(n for n in lines if not n.startswith(CHOSEN_BY_TORCH)))


if __name__ == "__main__":
    main()
