"""Faster R-CNN: a backbone, an optional pyramid, the RPN and the second stage."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from frcnn.config.model import ModelConfig
from frcnn.models.anchor_grid import AnchorGrid, Anchors
from frcnn.models.backbone import Backbone
from frcnn.models.fpn import FeaturePyramid
from frcnn.models.postprocess import select_detections
from frcnn.models.proposals import propose
from frcnn.models.roi_heads import RoiHeads, Terms
from frcnn.models.rpn import RegionProposalNetwork
from frcnn.models.targets import objects_without_positive, sample_counts
from frcnn.models.views import extra_views
from frcnn.ops.boxes import clip
from frcnn.ops.feature_table import FeatureTable
from frcnn.ops.matching import Overlaps
from frcnn.structures import Detections, GroundTruth, Images

RECALL_IOU = 0.5


class FirstStage(NamedTuple):
    table: FeatureTable
    anchors: Anchors
    logits: Tensor  # [B, N] of every anchor
    deltas: Tensor  # [B, N, 4]
    proposals: Detections


class Stages(NamedTuple):
    """Everything on the way to the detections, for those who ask where an object was lost."""

    first: FirstStage
    scores: Tensor  # [B, proposals, classes]
    boxes: Tensor  # [B, proposals, classes, 4] refined and clipped
    detections: Detections


class Detector(nn.Module):
    """`pretrained` fetches the backbone's ImageNet weights; otherwise all weights are random."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig, classes: int, pretrained: bool = False) -> None:
        super().__init__()
        config.check()
        self.config = config
        self.backbone = Backbone(config.backbone, pretrained, config.input.canvas(64, 96))
        self.neck: nn.Module = nn.Identity()
        channels = self.backbone.channels[0]
        if config.neck.kind == "fpn":
            self.neck = FeaturePyramid(config.neck, self.backbone.channels)
            channels = config.neck.channels
        self.anchor_grid = AnchorGrid(config.anchors)
        self.rpn = RegionProposalNetwork(config.rpn, channels, self.anchor_grid.per_cell)
        self.roi_heads = RoiHeads(config, channels, classes, pretrained)
        for name in ("mean", "std"):
            values = getattr(config.input, name) or getattr(self.backbone, name)
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                module.weight.data = module.weight.data.to(memory_format=torch.channels_last)

    def forward(self, images: Images) -> Detections:
        return self.stages(images).detections

    def normalise(self, images: Images) -> Tensor:
        """Float pictures whose padding is zero."""
        pixels, sizes = images
        rows = torch.arange(pixels.shape[2], device=pixels.device) < sizes[:, :1]
        columns = torch.arange(pixels.shape[3], device=pixels.device) < sizes[:, 1:]
        on_picture = rows[:, None, :, None] & columns[:, None, None, :]
        pictures = (pixels.to(self.mean.dtype) / 255).sub_(self.mean).div_(self.std)
        return pictures.mul_(on_picture).contiguous(memory_format=torch.channels_last)

    def features(self, pictures: Tensor) -> FeatureTable:
        return FeatureTable.of(self.neck(self.backbone(pictures)), self.config.strides)

    def first_stage(self, images: Images) -> FirstStage:
        table = self.features(self.normalise(images))
        anchors = self.anchor_grid(table, images.pixels.shape[2:], images.sizes)
        logits, deltas = self.rpn.everywhere(table)
        proposals = propose(logits, deltas, anchors, images.sizes, self.config.rpn, self.training)
        return FirstStage(table, anchors, logits, deltas, proposals)

    def stages(self, images: Images) -> Stages:
        first, sizes = self.first_stage(images), images.sizes
        proposals = first.proposals
        scores, boxes = self.roi_heads(first.table, proposals, sizes)
        # Further views judge the same proposals, and the answers are averaged.
        for count, view in enumerate(extra_views(self.config.test), 2):
            table = self.features(
                view.of_pictures(self.normalise(images), sizes, self.config.input)
            )
            moved = proposals._replace(boxes=view.of_boxes(proposals.boxes, sizes))
            view_scores, view_boxes = self.roi_heads(table, moved, sizes * view.scale)
            scores = scores.lerp(view_scores, 1 / count)
            boxes = boxes.lerp(view.undo(view_boxes, sizes), 1 / count)
        if share := self.config.test.objectness_share:
            scores = scores ** (1 - share) * proposals.scores[..., None] ** share
        boxes = clip(boxes, sizes).expand(*scores.shape, 4)
        detections = select_detections(scores, boxes, proposals.valid, self.config.test)
        return Stages(first, scores, boxes, detections)

    def losses(
        self, images: Images, truth: GroundTruth, seeds: Tensor, first: FirstStage | None = None
    ) -> tuple[Terms, Terms]:
        """The four losses and some counts, [B] each. `seeds` [B] decide each image's samples."""
        table, anchors, _, _, proposals = self.first_stage(images) if first is None else first
        match, targets = self.rpn.targets(anchors, images.sizes, truth, seeds)
        rpn_losses = self.rpn.losses(table, targets)  # first, for a lower peak in the backward pass
        roi_losses, counts = self.roi_heads.losses(table, proposals, images.sizes, truth, seeds)

        proposed = Overlaps(proposals.boxes, proposals.valid, truth.boxes, truth.is_object)
        counts = counts | sample_counts(targets, "anchors")
        counts["objects"] = truth.is_object.sum(1)
        counts["objects_without_anchor"] = objects_without_positive(match, truth)
        counts["objects_proposed"] = (proposed.best_of_objects() >= RECALL_IOU).sum(1)
        return rpn_losses | roi_losses, counts
