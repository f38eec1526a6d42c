"""`frcnn check` with its report, beside decoding each picture once."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from PIL import Image

from frcnn.data.synthetic import Scene, write_shapes
from scripts.benchmarks.harness import Row, Settings, interleaved


def run(settings: Settings) -> Iterator[Row]:
    for pictures in (10,) if settings.quick else (50, 2000):
        with tempfile.TemporaryDirectory() as scratch:
            root = write_shapes(Path(scratch, "data"), {"train": pictures}, Scene(480, 640))
            outputs = (Path(scratch, str(number)) for number in count())
            jobs = partial(_check, root, outputs), partial(_decode, root)
            seconds = interleaved(*jobs, rounds=1 if settings.quick else 3, warmup=0)
        yield Row(f"frcnn check, {pictures:,} JPEGs of 480x640", "s", *seconds, "decoding them")


def _check(root: Path, outputs: Iterator[Path]) -> None:
    words = "-m", "frcnn", "check", f"data.root={root}", f"output={next(outputs)}"
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def _decode(root: Path) -> None:
    for file in root.rglob("*.jpg"):
        with Image.open(file) as picture:
            picture.load()
