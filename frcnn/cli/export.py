"""Write a model as ONNX, with resizing and NMS inside, checked against PyTorch.

  frcnn export checkpoint=RUN/best.safetensors

model.onnx takes `image`, uint8 RGB [height, width, 3] of any size. It gives `boxes` (xyxy, in that
picture's pixels), `scores` and `labels`. Its metadata holds `classes` and `thresholds` as JSON.
check_on=PICTURE adds a picture of your own to the check.
"""

import logging
from typing import Any

from frcnn.cli.outputs import unused_output
from frcnn.config.section import PathText, Section, flatten

log = logging.getLogger(__name__)
FILE = "model.onnx"


class Options(Section, frozen=True):
    checkpoint: PathText
    output: PathText | None = None
    check_on: PathText | None = None
    model: dict[str, Any] = {}


def run(options: Options) -> None:
    path = unused_output(options.output, FILE) / FILE

    from frcnn.data.images import read_image
    from frcnn.export.onnx_file import export_onnx
    from frcnn.predictor import load
    from frcnn.report.terminal import print_table

    pictures = [read_image(options.check_on)] if options.check_on else []
    predictor = load(options.checkpoint, "cpu", overrides=flatten(options.model))
    log.info("Exporting and checking; this can take a minute.")
    rows = [
        (f"{width} x {height}", detections, *(f"{share:.1%}" for share in shares))
        for height, width, detections, *shares in export_onnx(predictor, path, pictures)
    ]
    columns = "picture", "detections", "same detections", "same proposals"
    print_table("onnxruntime beside PyTorch", columns, rows)
    log.info("Wrote %s (%.1f MB).", path, path.stat().st_size / 1e6)
