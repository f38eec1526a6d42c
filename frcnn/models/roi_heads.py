"""The second stage: classify each proposal and refine its box. A cascade does so repeatedly."""

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.model import ModelConfig, RoiConfig
from frcnn.models.box_head import BoxHead
from frcnn.models.dynamic import DynamicThresholds
from frcnn.models.targets import TargetLayer, sample_counts, weighted_sum
from frcnn.ops.box_coding import decode
from frcnn.ops.boxes import clip, harmless, iou, sides
from frcnn.ops.feature_table import FeatureTable
from frcnn.ops.roi_pooling import assign_levels, roi_align, roi_align_adaptive, roi_pool
from frcnn.ops.sampling import uniform_noise
from frcnn.structures import Detections, GroundTruth, Targets

Terms = dict[str, Tensor]  # named values, [B] each


def stage_configs(config: RoiConfig) -> list[RoiConfig]:
    """Later stages see better boxes, so they ask for more overlap and weigh smaller deltas more."""
    return [config] + [
        msgspec.structs.replace(
            config,
            positive_iou=threshold,
            negative_iou=threshold,
            delta_weights=tuple(stage * weight for weight in config.delta_weights),
        )
        for stage, threshold in enumerate(config.cascade_ious, 2)
    ]


class RoiHeads(nn.Module):
    def __init__(self, config: ModelConfig, channels: int, classes: int, pretrained: bool) -> None:
        super().__init__()
        self.config = config.roi
        self.strides = config.backbone.strides
        self.target_layers = [TargetLayer(c, "model.roi") for c in stage_configs(config.roi)]
        self.heads = nn.ModuleList(
            BoxHead(config.roi, config.backbone, channels, classes, pretrained)
            for _ in self.target_layers
        )
        self.dynamic = DynamicThresholds(config.roi) if config.roi.dynamic else None

    def pool(self, table: FeatureTable, boxes: Tensor) -> Tensor:
        config, levels = self.config, len(self.strides)
        level = assign_levels(boxes, self.strides, config.canonical_size)
        if config.pooler == "pool":
            return roi_pool(table, boxes, level, config.pool_size, levels)
        if config.pool_samples == 0:
            return roi_align_adaptive(table, boxes, level, config.pool_size, config.aligned, levels)
        return roi_align(table, boxes, level, config.pool_size, config.pool_samples, config.aligned)

    def forward(
        self, table: FeatureTable, proposals: Detections, sizes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Scores [B, N, classes] and unclipped boxes [B, N, classes or 1, 4] of each proposal."""
        boxes, valid = harmless(proposals.boxes, proposals.valid), proposals.valid
        scores = []
        for stage, (head, layer) in enumerate(zip(self.heads, self.target_layers, strict=True), 1):
            logits, deltas = head(self.pool(table, boxes), valid, None)
            scores.append(logits.softmax(-1)[..., 1:])
            if stage < len(self.heads):
                boxes, _ = _refine(boxes, logits, deltas, sizes, layer)
        refined = decode(deltas, boxes[:, :, None], layer.config.delta_weights)
        return torch.stack(scores).mean(0), refined

    def losses(
        self,
        table: FeatureTable,
        proposals: Detections,
        sizes: Tensor,
        truth: GroundTruth,
        seeds: Tensor,
    ) -> tuple[Terms, Terms]:
        """The two losses, summed over stages, and statistics of the first stage's sample."""
        boxes, valid = proposals.boxes, proposals.valid
        class_losses, box_losses, statistics = [], [], {}
        threshold, beta = (self.dynamic.iou, self.dynamic.beta) if self.dynamic else (None, None)
        for stage, (head, layer) in enumerate(zip(self.heads, self.target_layers, strict=True)):
            # Objects join the proposals, so that there are positives from the first step on.
            count = boxes.shape[1]
            candidates = torch.cat([boxes, truth.boxes], 1)
            match = layer.label(
                candidates, torch.cat([valid, truth.is_object], 1), truth, threshold
            )
            noise = uniform_noise(seeds, 1 + stage, candidates.shape[1])
            targets = layer.sample(candidates, match, truth, noise)
            if stage == 0:
                statistics = sample_counts(targets, "rois")
            if self.dynamic:
                statistics |= self.dynamic.observe(match.iou[:, :count], targets)

            logits, deltas = head(self.pool(table, targets.boxes), targets.valid, seeds + stage)
            own_deltas = _deltas_of(deltas, targets.labels - 1)
            class_losses.append(self._class_loss(logits, own_deltas, targets, layer) / 2**stage)
            box_losses.append(layer.box_loss(own_deltas, targets, beta) / 2**stage)
            if stage + 1 < len(self.heads):
                boxes, valid = _refine(targets.boxes, logits, deltas, sizes, layer)
                valid = valid & targets.valid & (targets.index < count)
        losses = {"roi_class": torch.stack(class_losses), "roi_box": torch.stack(box_losses)}
        return {name: stages.sum(0) for name, stages in losses.items()}, statistics

    def _class_loss(
        self, logits: Tensor, deltas: Tensor, targets: Targets, layer: TargetLayer
    ) -> Tensor:
        log_scores = F.log_softmax(logits, -1)
        cross_entropy = -log_scores.gather(2, targets.labels[..., None])[..., 0]
        if self.config.iou_aware_scores:
            # A positive is its class only as far as its refined box fits; the rest is background.
            refined = decode(deltas.detach(), targets.boxes, layer.config.delta_weights)
            fit = iou(refined, targets.object_boxes)
            cross_entropy = fit * cross_entropy - (1 - fit) * log_scores[..., 0]
        return weighted_sum(cross_entropy, targets)


def _deltas_of(deltas: Tensor, classes: Tensor) -> Tensor:
    """[B, S, 4] the deltas for `classes` [B, S], out of [B, S, classes or 1, 4]."""
    slot = classes.clamp(0, deltas.shape[2] - 1)
    return deltas.gather(2, slot[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]


def _refine(
    boxes: Tensor, logits: Tensor, deltas: Tensor, sizes: Tensor, layer: TargetLayer
) -> tuple[Tensor, Tensor]:
    """The next stage's boxes, moved as the likeliest class says, and which still have an area."""
    deltas = _deltas_of(deltas.detach(), logits[..., 1:].argmax(-1))
    refined = clip(decode(deltas, boxes, layer.config.delta_weights), sizes)
    has_area = sides(refined).amin(-1) > 0
    return torch.where(has_area[..., None], refined, boxes), has_area
