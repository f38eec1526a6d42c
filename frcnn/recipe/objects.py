"""A sample of a split's objects, for the rules to measure."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from frcnn.annotations import Annotations
from frcnn.config.model import InputConfig, ModelConfig
from frcnn.data.coverage import Floats, best_anchor_iou, resize_factors
from frcnn.errors import UserError

SAMPLE = 4000
FEWEST_OF_A_CLASS = 10  # fewer may be stray labels
SMALL, LARGE = 0.2, 0.9  # quantiles of size
GOOD_ANCHOR_IOU = 0.5


@dataclass(frozen=True)
class Objects:
    boxes: Floats  # [M, 4] clipped, each with an area
    frames: NDArray[np.int64]  # [M, 2] height and width of their pictures
    labels: NDArray[np.int64]

    def sides(self, config: InputConfig) -> Floats:
        """[M, 2] width and height, after resizing."""
        sides = self.boxes[:, 2:] - self.boxes[:, :2]
        return sides * resize_factors(self.frames, config)[:, None]

    def small_side(self, config: InputConfig) -> float:
        """The short side of small objects after resizing. No whole class counts as an outlier."""
        sides = self.sides(config).min(1)
        return float(min([np.quantile(sides, SMALL), *self._class_medians(sides)]))

    def large_side(self, config: InputConfig) -> float:
        """The same for the long side of large objects."""
        sides = self.sides(config).max(1)
        return float(max([np.quantile(sides, LARGE), *self._class_medians(sides)]))

    def shares_of_picture(self) -> tuple[float, float]:
        """Those two sides, as shares of their picture's short side."""
        config = InputConfig(short_side=1024, long_side=16384)
        return self.small_side(config) / 1024, self.large_side(config) / 1024

    def _class_medians(self, values: Floats) -> list[float]:
        distinct = np.unique(np.column_stack([self.labels, self.boxes]), axis=0)[:, 0].astype(int)
        learnable = np.flatnonzero(np.bincount(distinct) >= FEWEST_OF_A_CLASS)
        return [float(np.median(values[self.labels == label])) for label in learnable]

    def share_with_good_anchor(self, config: ModelConfig) -> float:
        return float((best_anchor_iou(self.boxes, self.frames, config) >= GOOD_ANCHOR_IOU).mean())


def sample_objects(split: Annotations) -> Objects:
    """Rare classes are drawn more often than their share, since each counts equally in AP."""
    frames = split.sizes[split.image_index]
    boxes = split.boxes.clip(0, np.tile(frames[:, ::-1], 2))
    usable = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1) & ~split.ignore)
    if not len(usable):
        raise UserError(
            f"No box of the {split.name} split lies within its picture; see `frcnn check`."
        )
    labels = split.labels[usable]
    weights = np.bincount(labels)[labels] ** -0.5
    drawn = np.random.default_rng(0).choice(usable, SAMPLE, p=weights / weights.sum())
    return Objects(boxes[drawn], frames[drawn], split.labels[drawn])
