"""The target layer: from candidates and objects to what each sampled candidate should predict.

Both stages use it, the RPN on anchors and the second stage on proposals. docs/method.md walks
through the steps.
"""

from typing import TypeVar

import torch
from torch import Tensor

from frcnn.config.model import TargetConfig
from frcnn.errors import UserError
from frcnn.ops.box_coding import encode
from frcnn.ops.boxes import harmless, precise, take
from frcnn.ops.losses import BOX_LOSSES, Beta
from frcnn.ops.matching import MATCHERS, Overlaps, Threshold
from frcnn.ops.sampling import balanced_sample, weighted_noise
from frcnn.structures import IGNORED, NEGATIVE, POSITIVE, GroundTruth, Match, Targets

T = TypeVar("T")


class TargetLayer:
    """`key` is where its settings stand, such as "model.rpn"."""

    def __init__(self, config: TargetConfig, key: str) -> None:
        self.config = config
        self.matcher = _named(MATCHERS, config.matcher, f"{key}.matcher")
        self.box_loss_of_samples = _named(BOX_LOSSES, config.box_loss, f"{key}.box_loss")

    def label(
        self, candidates: Tensor, usable: Tensor, truth: GroundTruth, iou: Threshold | None = None
    ) -> Match:
        """Label candidates [B, N, 4]. If given, `iou` replaces both thresholds."""
        config = self.config
        thresholds = (config.positive_iou, config.negative_iou) if iou is None else (iou, iou)
        overlaps = Overlaps(candidates, usable, truth.boxes, truth.is_object)
        match = self.matcher(overlaps, *thresholds, config.best_is_positive)
        if truth.ignore is None:
            return match
        regions = Overlaps(candidates, usable, truth.boxes, truth.valid & truth.ignore)
        return ignore_covered_negatives(match, regions, config.ignore_overlap)

    def sample(
        self, candidates: Tensor, match: Match, truth: GroundTruth, noise: Tensor
    ) -> Targets:
        """Draw the balanced sample, and work out targets and weights for it alone."""
        config = self.config
        if config.balance_objects:
            rivals = positives_of_same_object(match.gt_index, match.state == POSITIVE, truth)
            noise = weighted_noise(noise, -rivals.log())
        index, valid = balanced_sample(match.state, noise, config.samples, config.positive_fraction)
        positive = valid & (match.state.gather(1, index) == POSITIVE)
        gt_index = match.gt_index.gather(1, index)
        boxes = harmless(take(candidates, index), valid)
        object_boxes = torch.where(positive[..., None], take(truth.boxes, gt_index), boxes)
        weights = outside_weights(valid, boxes.dtype)
        if config.balance_objects:
            weights = shared_between_objects(weights, gt_index, positive, truth)
        return Targets(
            index=index,
            boxes=boxes,
            object_boxes=object_boxes,
            labels=torch.where(positive, truth.labels.gather(1, gt_index) + 1, 0),
            deltas=box_targets(boxes, object_boxes, positive, config),
            inside_weights=inside_weights(positive, config.inside_weight, boxes.dtype),
            outside_weights=weights,
            valid=valid,
        )

    def box_loss(self, deltas: Tensor, targets: Targets, beta: Beta | None = None) -> Tensor:
        """[B] lambda × the weighted sum of the box loss, for predicted deltas [B, S, 4]."""
        config = self.config
        beta = config.smooth_l1_beta if beta is None else beta
        deltas = torch.where((targets.labels > 0)[..., None], precise(deltas), 0.0)
        losses = self.box_loss_of_samples(deltas, targets, config.delta_weights, beta)
        return config.box_loss_weight * weighted_sum(losses, targets)


def ignore_covered_negatives(match: Match, regions: Overlaps, most: float) -> Match:
    """Crowds and difficult objects are not background."""
    covered = (match.state == NEGATIVE) & (regions.covered_share() > most)
    return match._replace(state=match.state.masked_fill(covered, IGNORED))


def box_targets(boxes: Tensor, objects: Tensor, positive: Tensor, config: TargetConfig) -> Tensor:
    return torch.where(positive[..., None], encode(objects, boxes, config.delta_weights), 0.0)


def inside_weights(positive: Tensor, weight: float, dtype: torch.dtype) -> Tensor:
    """Only positives have a box to learn."""
    return positive.to(dtype) * weight


def outside_weights(valid: Tensor, dtype: torch.dtype) -> Tensor:
    """1 / the number sampled in that image, so that a weighted sum is a mean."""
    return valid.to(dtype) / valid.sum(1, keepdim=True).clamp(min=1)


def weighted_sum(losses: Tensor, targets: Targets) -> Tensor:
    """[B] each image's loss, from one [B, S] for each sample."""
    return (losses * targets.outside_weights).sum(1)


def sample_counts(targets: Targets, what: str) -> dict[str, Tensor]:
    positives = (targets.labels > 0).sum(1)
    return {f"positive_{what}": positives, f"negative_{what}": targets.valid.sum(1) - positives}


def positives_per_object(gt_index: Tensor, positive: Tensor, truth: GroundTruth) -> Tensor:
    """[B, G] how many positives stand for each object."""
    return torch.zeros_like(truth.labels).scatter_add(1, gt_index, positive.long())


def positives_of_same_object(gt_index: Tensor, positive: Tensor, truth: GroundTruth) -> Tensor:
    """[B, N] how many positives stand for each positive's object; 1 for other candidates."""
    counts = positives_per_object(gt_index, positive, truth)
    return torch.where(positive, counts.gather(1, gt_index), 1)


def shared_between_objects(
    weights: Tensor, gt_index: Tensor, positive: Tensor, truth: GroundTruth
) -> Tensor:
    """[B, S] the positives' total weight, split equally between the objects they stand for."""
    shares = positive.to(weights.dtype) / positives_of_same_object(gt_index, positive, truth)
    objects = shares.sum(1, keepdim=True).clamp(min=1)
    return torch.where(positive, shares * (weights * positive).sum(1, True) / objects, weights)


def objects_without_positive(match: Match, truth: GroundTruth) -> Tensor:
    """[B] how many objects no candidate stands for."""
    positives = positives_per_object(match.gt_index, match.state == POSITIVE, truth)
    return (truth.is_object & (positives == 0)).sum(1)


def _named(choices: dict[str, T], name: str, key: str) -> T:
    if name not in choices:
        raise UserError(f"{key}={name} is not known. Choose from {', '.join(choices)}.")
    return choices[name]
