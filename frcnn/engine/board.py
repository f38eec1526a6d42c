"""TensorBoard: curves, pictures and hyperparameters."""

import io
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor

from frcnn.config.run import RunConfig
from frcnn.config.section import to_flat
from frcnn.data.loader import Batch
from frcnn.devices import moved
from frcnn.metrics.thresholds import DEFAULT_THRESHOLD
from frcnn.models.detector import Detector
from frcnn.report.drawing import AMBER, BLUE, GREEN, RED, draw_boxes

PICTURE_SIDE = 640
NEGATIVES_SHOWN, PROPOSALS_SHOWN = 12, 30


@contextmanager
def open_board(folder: Path, step: int) -> Iterator["Board"]:
    """A new event file for a run that has made `step` steps."""
    folder.mkdir(exist_ok=True)
    earlier = list(folder.glob("events.out.tfevents.*"))
    for file in earlier if step == 0 else []:
        file.unlink()  # of an attempt that saved nothing, perhaps with other hyperparameters
    # TensorBoard reads files in the order of their names, and the clocks of machines differ.
    number = 1 + sum(file.exists() for file in earlier)
    records = RecordWriter((folder / f"events.out.tfevents.{number:06}").open("ab"))
    try:
        yield Board(records, step)
    finally:
        with suppress(OSError):  # a write that failed has been reported already
            records.close()


class Board:
    """Writes at once. SummaryWriter's thread would meet a full disk with a traceback."""

    def __init__(self, records: RecordWriter, step: int) -> None:
        self.records = records
        self._write(0, file_version="brain.Event:2")
        # This purges whatever an interrupted run logged after `step`, which is done again.
        self._write(step + 1, session_log=SessionLog(status=SessionLog.START))

    def describe(self, config: RunConfig, name: str) -> None:
        """Hyperparameters go beside the curves, so that a sweep can be sorted by val/AP."""
        values = {
            key: value if isinstance(value, bool | int | float | str) else str(value)
            for key, value in to_flat(config).items()
            if key != "output"
        }
        self._write(0, summary=hparams_pb(values, trial_id=name))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(step, summary=Summary(value=entries))

    @torch.no_grad()
    def pictures(
        self, step: int, detector: Detector, batch: Batch, classes: tuple[str, ...]
    ) -> None:
        """What the first picture of a batch looks like at each stage. Its objects are green."""
        device = detector.mean.device
        images, truth = moved(batch.images, device), moved(batch.truth, device)
        stages = detector.stages(images)
        first, found = stages.first, stages.detections
        _, targets = detector.rpn.targets(
            first.anchors, images.sizes, truth, batch.seeds.to(device)
        )
        height, width = batch.images.sizes[0].tolist()
        picture = batch.images.pixels[0, :, :height, :width].permute(1, 2, 0).numpy()

        def show(tag: str, *layers: tuple[Tensor, tuple[int, int, int]]) -> None:
            layers = ((truth.boxes[0, truth.is_object[0]], GREEN), *layers)  # the first is on top
            boxes = torch.cat([boxes for boxes, _ in layers]).cpu().numpy()
            colours = [colour for boxes, colour in layers for _ in boxes]
            self._add(
                tag, step, draw_boxes(picture, boxes, colours=colours, long_side=PICTURE_SIDE)
            )

        anchors, positive = targets.boxes[0], targets.labels[0] > 0
        negatives = anchors[targets.valid[0] & ~positive][:NEGATIVES_SHOWN]
        show("anchors (positive amber, negative red)", (anchors[positive], AMBER), (negatives, RED))
        proposals = first.proposals.boxes[0, first.proposals.valid[0]]
        show(f"proposals (best {PROPOSALS_SHOWN})", (proposals[:PROPOSALS_SHOWN], BLUE))

        sure = found.valid[0] & (found.scores[0] >= DEFAULT_THRESHOLD / 2)
        boxes, scores, labels = (part[0, sure].cpu().numpy() for part in found[:3])
        captions = [f"{classes[n]} {score:.2f}" for n, score in zip(labels, scores, strict=True)]
        drawn = draw_boxes(picture, boxes, captions, labels=labels, long_side=PICTURE_SIDE)
        self._add("detections", step, drawn)

    def _add(self, tag: str, step: int, picture: Image.Image) -> None:
        encoded = io.BytesIO()
        picture.save(encoded, "JPEG", quality=90, subsampling=0)
        image = Summary.Image(
            height=picture.height, width=picture.width, encoded_image_string=encoded.getvalue()
        )
        self._write(step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def _write(self, step: int, **content: Any) -> None:
        self.records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
        self.records.flush()
