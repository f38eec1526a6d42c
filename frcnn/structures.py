"""The padded, batched types that pass between the detector's stages.

Shapes: B images, G object slots, N candidates (anchors or proposals), S samples, K outputs,
C channels. Boxes are xyxy and continuous, in the pixels of the resized picture, and never less
precise than float32. No value stands for padding: an invalid slot may hold anything, NaN included,
and only `valid` tells.
"""

from typing import NamedTuple

from torch import Tensor

IGNORED, NEGATIVE, POSITIVE = -1, 0, 1


class Images(NamedTuple):
    pixels: Tensor  # [B, 3, H, W] uint8 RGB; each picture sits at the top left of the canvas
    sizes: Tensor  # [B, 2] int64 height and width of each picture


class GroundTruth(NamedTuple):
    boxes: Tensor  # [B, G, 4], with G at least 1
    labels: Tensor  # [B, G] class indices from 0
    valid: Tensor  # [B, G]
    ignore: Tensor | None = None  # [B, G] crowd and difficult regions; None if a split has none

    @property
    def is_object(self) -> Tensor:
        """[B, G] the slots that hold something to find."""
        return self.valid if self.ignore is None else self.valid & ~self.ignore


class Match(NamedTuple):
    gt_index: Tensor  # [B, N] each candidate's object; meaningful where it is positive
    state: Tensor  # [B, N] IGNORED, NEGATIVE or POSITIVE
    iou: Tensor  # [B, N] each candidate's best IoU


class Targets(NamedTuple):
    """What the sampled candidates should predict. Positives come first."""

    index: Tensor  # type: ignore[assignment]  # [B, S] into the candidates
    boxes: Tensor  # [B, S, 4] the sampled candidates; a unit box in invalid slots
    object_boxes: Tensor  # [B, S, 4] a positive's object; elsewhere the candidate itself
    labels: Tensor  # [B, S] 0 for background, else class + 1
    deltas: Tensor  # [B, S, 4] zero outside positives
    inside_weights: Tensor  # [B, S]
    outside_weights: Tensor  # [B, S]
    valid: Tensor  # [B, S]


class Detections(NamedTuple):
    """Detections or proposals, best first; invalid slots come last."""

    boxes: Tensor  # [B, K, 4]
    scores: Tensor  # [B, K] in 0..1
    labels: Tensor  # [B, K] class indices from 0; always 0 for proposals
    valid: Tensor  # [B, K]
