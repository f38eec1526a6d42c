"""TensorBoard: curves, pictures and hyperparameters."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from frcnn.config.run import RunConfig
from frcnn.config.section import to_flat
from frcnn.data.loader import Batch
from frcnn.devices import moved
from frcnn.metrics.thresholds import DEFAULT_THRESHOLD
from frcnn.models.detector import Detector
from frcnn.report.drawing import AMBER, BLUE, GREEN, RED, draw_boxes

PICTURE_SIDE = 640
NEGATIVES_SHOWN, PROPOSALS_SHOWN = 12, 30


class Board:
    def __init__(self, folder: Path, step: int) -> None:
        # Whatever an interrupted run logged after `step` is about to be done again.
        self.writer = SummaryWriter(str(folder), purge_step=step + 1)

    def describe(self, config: RunConfig) -> None:
        """Hyperparameters go beside the curves, so that a sweep can be sorted by val/AP."""
        values = {
            key: value if isinstance(value, bool | int | float | str) else str(value)
            for key, value in to_flat(config).items()
        }
        for summary in hparams(values, {"val/AP": 0.0, "val/AP50": 0.0}):
            self.writer._get_file_writer().add_summary(summary)

    def scalars(self, step: int, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)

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
            layers += ((truth.boxes[0, truth.is_object[0]], GREEN),)
            boxes = torch.cat([boxes for boxes, _ in layers]).cpu().numpy()
            colours = [colour for boxes, colour in layers for _ in boxes]
            self._add(
                tag, step, draw_boxes(picture, boxes, colours=colours, long_side=PICTURE_SIDE)
            )

        anchors, positive = targets.boxes[0], targets.labels[0] > 0
        negatives = anchors[targets.valid[0] & ~positive][:NEGATIVES_SHOWN]
        show("anchors (positive amber, negative red)", (negatives, RED), (anchors[positive], AMBER))
        proposals = first.proposals.boxes[0, first.proposals.valid[0]]
        show(f"proposals (best {PROPOSALS_SHOWN})", (proposals[:PROPOSALS_SHOWN], BLUE))

        sure = found.valid[0] & (found.scores[0] >= DEFAULT_THRESHOLD / 2)
        boxes, scores, labels = (part[0, sure].cpu().numpy() for part in found[:3])
        captions = [f"{classes[n]} {score:.2f}" for n, score in zip(labels, scores, strict=True)]
        drawn = draw_boxes(picture, boxes, captions, labels=labels, long_side=PICTURE_SIDE)
        self._add("detections", step, drawn)

    def _add(self, tag: str, step: int, picture: object) -> None:
        self.writer.add_image(tag, np.asarray(picture), step, dataformats="HWC")
