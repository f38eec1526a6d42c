"""Following each object of a batch through the detector's stages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from frcnn.config.model import ModelConfig
from frcnn.config.section import updated
from frcnn.metrics import funnel
from frcnn.metrics.funnel import ANCHOR_IOU, COVER_IOU, Trace
from frcnn.models.detector import FirstStage, Stages
from frcnn.models.postprocess import select_detections
from frcnn.models.proposals import propose
from frcnn.ops.box_coding import decode
from frcnn.ops.boxes import clip, iou
from frcnn.ops.matching import Overlaps
from frcnn.structures import Detections, GroundTruth

_OBJECTS_AT_ONCE = 256


class Tracer:
    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.trials = [(stage, updated(config, keys)) for stage, keys in funnel.trials(config)]

    def __call__(self, stages: Stages, sizes: Tensor, truth: GroundTruth) -> list[Trace]:
        """For each image, a row for each valid slot of `truth`. A label of -1 is no known class."""
        lost_at = self._lost_at(stages, sizes, truth)
        recovered = truth.valid.new_zeros((*truth.valid.shape, len(self.trials)))
        for trial, (stage, config) in enumerate(self.trials):
            lost = truth.is_object & (lost_at == stage)
            if len(images := lost.any(1).nonzero()[:, 0]):
                passed = _try_again(stage, config, stages, sizes, truth, images)
                recovered[images, :, trial] = lost[images] & passed
        columns = [lost_at, truth.boxes[..., 2:] - truth.boxes[..., :2], recovered]
        arrays = [column.cpu().numpy() for column in columns]
        return [
            Trace._make(array[image, valid] for array in arrays)
            for image, valid in enumerate(truth.valid.cpu().numpy())
        ]

    def _lost_at(self, stages: Stages, sizes: Tensor, truth: GroundTruth) -> Tensor:
        """[B, G] the stage after the last that each object passed."""
        classified, located = _second_stage(stages, truth, self.config.test.min_score)
        proposals = stages.first.proposals
        kept = _best_iou(proposals.boxes, proposals.valid, truth) >= COVER_IOU
        passed = [kept, classified, located, _detected(stages.detections, truth)]
        lost_at = torch.full_like(truth.labels, funnel.PROPOSAL_KEPT)
        for stage, flags in enumerate(passed, funnel.PROPOSAL_KEPT):
            lost_at[flags] = stage + 1
        # Only objects that got no further are set against every anchor, which is the slow part.
        early = truth.is_object & (lost_at == funnel.PROPOSAL_KEPT)
        for image in early.any(1).nonzero()[:, 0].tolist():
            objects = truth.boxes[image, early[image]]
            lost_at[image, early[image]] = self._first_stage(stages.first, sizes, image, objects)
        return lost_at

    def _first_stage(self, first: FirstStage, sizes: Tensor, image: int, objects: Tensor) -> Tensor:
        """Where each of one image's objects was lost, given that no proposal covers it."""
        anchors = first.anchors.boxes[None]
        moved = decode(first.deltas[image, None], anchors, self.config.rpn.delta_weights)
        usable, every = (
            first.anchors.on_picture[image, None],
            objects.new_ones(1, len(objects)).bool(),
        )
        anchored, proposed = (
            Overlaps(boxes, usable, objects[None], every).best_of_objects()[0] >= least
            for boxes, least in (
                (anchors, ANCHOR_IOU),
                (clip(moved, sizes[image, None]), COVER_IOU),
            )
        )
        later = torch.where(proposed, funnel.PROPOSAL_KEPT, funnel.PROPOSED)
        return torch.where(anchored, later, funnel.ANCHOR)


def _try_again(
    stage: int,
    config: ModelConfig,
    stages: Stages,
    sizes: Tensor,
    truth: GroundTruth,
    images: Tensor,
) -> Tensor:
    """[images, G] which objects pass a stage under other settings."""
    first, truth = (
        stages.first,
        GroundTruth(*_rows((truth.boxes, truth.labels, truth.is_object), images)),
    )
    if stage == funnel.PROPOSAL_KEPT:
        anchors = first.anchors._replace(on_picture=first.anchors.on_picture[images])
        logits, deltas = _rows((first.logits, first.deltas), images)
        proposals = propose(logits, deltas, anchors, sizes[images], config.rpn, training=False)
        return _best_iou(proposals.boxes, proposals.valid, truth) >= COVER_IOU
    scores, boxes, valid = _rows((stages.scores, stages.boxes, first.proposals.valid), images)
    return _detected(select_detections(scores, boxes, valid, config.test), truth)


def _rows(tensors: Sequence[Tensor], images: Tensor) -> list[Tensor]:
    return [tensor[images] for tensor in tensors]


def _best_iou(boxes: Tensor, usable: Tensor, truth: GroundTruth) -> Tensor:
    return Overlaps(boxes, usable, truth.boxes, truth.valid).best_of_objects()


def _second_stage(stages: Stages, truth: GroundTruth, min_score: float) -> tuple[Tensor, Tensor]:
    """[B, G] whether a proposal that names its class covers an object: as it is, and refined."""
    proposals = stages.first.proposals
    batch = torch.arange(len(truth.labels), device=truth.labels.device)[:, None]
    before: list[Tensor] = []
    after: list[Tensor] = []
    for objects, labels in zip(
        truth.boxes.split(_OBJECTS_AT_ONCE, 1), truth.labels.split(_OBJECTS_AT_ONCE, 1), strict=True
    ):
        known = (labels >= 0) & (labels < stages.scores.shape[2])
        scores, refined = (of[batch, :, labels * known] for of in (stages.scores, stages.boxes))
        named = (scores > min_score) & proposals.valid[:, None] & known[..., None]
        for covered, boxes in ((before, proposals.boxes[:, None]), (after, refined)):
            covered.append((named & (iou(objects[:, :, None], boxes) >= COVER_IOU)).any(2))
    return torch.cat(before, 1), torch.cat(after, 1)


def _detected(detections: Detections, truth: GroundTruth) -> Tensor:
    """[B, G] objects that are the best match of some detection of their class."""
    detected = torch.zeros_like(truth.valid)
    for boxes, labels, valid in zip(
        *(
            part.split(_OBJECTS_AT_ONCE, 1)
            for part in (detections.boxes, detections.labels, detections.valid)
        ),
        strict=True,
    ):
        alike = (
            (labels[..., None] == truth.labels[:, None])
            & valid[..., None]
            & truth.is_object[:, None]
        )
        overlaps = torch.where(alike, iou(boxes[:, :, None], truth.boxes[:, None]), 0)
        detected |= ((overlaps == overlaps.amax(2, keepdim=True)) & (overlaps >= COVER_IOU)).any(1)
    return detected
