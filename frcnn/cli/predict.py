"""Find objects in a picture, a folder of pictures, or those that match a pattern.

  frcnn predict checkpoint=RUN/best.safetensors source=photos
  frcnn predict checkpoint=FILE 'source=photos/**/*.jpg' labels=yolo draw=false

Writes predictions.json, and the pictures with their boxes in drawn/.
threshold=0.3, or 'threshold={cat:0.3,dog:0.6}', replaces the model's own score thresholds.
labels= also writes dataset/, a model-labelled data set to correct and train on.
tile=1024 cuts larger pictures into overlapping squares of that many pixels.
"""

import logging
import shlex
from functools import partial
from typing import Any, Literal

from frcnn.cli.outputs import unused_output
from frcnn.config.section import Count, Fraction, PathText, Section, flatten

log = logging.getLogger(__name__)


class Options(Section, frozen=True):
    checkpoint: PathText
    source: PathText
    output: PathText | None = None
    threshold: Fraction | dict[str, Fraction] | None = None
    draw: bool = True
    labels: Literal["coco", "voc", "yolo"] | None = None
    tile: Count | None = None
    tile_overlap: Fraction = 0.2
    batch_size: Count | None = None
    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    model: dict[str, Any] = {}


def run(options: Options) -> int:
    from frcnn.cli.picture_source import DATASET, DRAWN, PREDICTIONS, find_pictures

    output = unused_output(options.output, PREDICTIONS, DRAWN, DATASET)
    sources = find_pictures(options.source)

    from frcnn.cli.predict_job import predict_into
    from frcnn.data.problems import counted
    from frcnn.predictor import load

    overrides = flatten(options.model)
    predictor = load(
        options.checkpoint, options.device, precision=options.precision, overrides=overrides
    )
    stream = partial(
        predictor.stream,
        threshold=options.threshold,
        tile=options.tile,
        tile_overlap=options.tile_overlap,
        batch_size=options.batch_size,
    )
    tally = predict_into(output, sources, stream, predictor.classes, options.draw, options.labels)
    done = counted(len(sources) - tally.failures, "picture")
    log.info("%s in %s: %s", counted(tally.detections, "detection"), done, output / PREDICTIONS)
    if options.labels:
        log.info("Model-labelled data set: %s", shlex.quote(f"data.root={output / DATASET}"))
    if tally.failures:
        log.error("%s could not be read; see above.", counted(tally.failures, "file"))
    return 1 if tally.failures else 0
