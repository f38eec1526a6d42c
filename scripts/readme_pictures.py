"""Make the pictures in docs/images from a run on the generated data. Needs chromium.

python train.py output=RUN && python scripts/readme_pictures.py RUN
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from PIL import Image

import frcnn
from frcnn.cli.main import main as run_command
from frcnn.data.synthetic import generated_root
from frcnn.report.drawing import draw_boxes

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "images"
WINDOW = "1100,804"  # the report down to the funnel
COLUMNS, SIDE, GAP = 3, 320, 8
FEWEST_DETECTIONS = 4


def report_picture(run: Path) -> Image.Image:
    """The model is allowed too few proposals, so that the funnel has a fault to find."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        keys = [f"checkpoint={run / 'best.safetensors'}", f"output={folder}"]
        if status := run_command(["evaluate", *keys, "model.rpn.test_top_n=5"]):
            raise SystemExit(status)
        shot = Path(folder, "report.png")
        flags = ["--headless", "--hide-scrollbars", "--disable-background-networking"]
        flags += [f"--user-data-dir={folder}", f"--window-size={WINDOW}", f"--screenshot={shot}"]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        page = Path(folder, "report.html").as_uri()
        subprocess.run(["chromium", *flags, page], check=True, capture_output=True)
        return Image.open(shot).convert("RGB")


def detections_picture(run: Path) -> Image.Image:
    """The first validation pictures that have several detections, side by side."""
    files = sorted((generated_root() / "val").iterdir())
    drawn = []
    for found in frcnn.load(run / "best.safetensors").stream(files):
        if len(found) >= FEWEST_DETECTIONS:
            picture = Image.open(found.file)
            drawn.append(
                draw_boxes(
                    picture, found.boxes, found.captions, labels=found.labels, long_side=SIDE
                )
            )
        if len(drawn) == COLUMNS:
            break
    sheet = Image.new("RGB", (COLUMNS * (SIDE + GAP) - GAP, drawn[0].height), "white")
    for column, picture in enumerate(drawn):
        sheet.paste(picture, (column * (SIDE + GAP), 0))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the output folder of a run with no data.root")
    run = parser.parse_args().run
    FOLDER.mkdir(exist_ok=True)
    for name, make in (("report.png", report_picture), ("detections.png", detections_picture)):
        picture = make(run)
        palette = picture.quantize(
            method=Image.Quantize.MAXCOVERAGE, kmeans=2000
        )  # for a small file
        picture.quantize(palette=palette).save(FOLDER / name, optimize=True)


if __name__ == "__main__":
    main()
