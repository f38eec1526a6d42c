"""Anchors fitted to the boxes."""

from collections.abc import Sequence

import numpy as np

from frcnn.config.model import ModelConfig
from frcnn.config.section import Tree, updated
from frcnn.data.coverage import Floats
from frcnn.recipe.objects import Objects

CELLS_ACROSS = 3.5  # an object goes to the coarsest map on which its short side spans this many
ENOUGH = 0.99  # of the training objects should have a good anchor; fewer unseen ones will
SHAPES = ((1, 3), (2, 3), (2, 5), (3, 5), (3, 7))  # sizes a level and ratios, cheapest first


def fit_anchors(
    objects: Objects, config: ModelConfig, shapes: Sequence[tuple[int, int]], free: list[str]
) -> tuple[Tree, float]:
    """The fewest shapes that give enough objects a good anchor, and the share that has one.

    `free` names which of "sizes" and "ratios" may change.
    """
    sides = objects.sides(config.input)
    trials = []
    for sizes, ratios in shapes:
        fitted = {
            "sizes": _sizes(sides, config.strides, sizes),
            "ratios": _centres(sides[:, 1] / sides[:, 0], ratios),
        }
        keys = {f"anchors.{key}": fitted[key] for key in free}
        trials.append((keys, objects.share_with_good_anchor(updated(config, keys))))
    # Objects too small for the finest map stay uncovered however many shapes there are.
    wanted = min(ENOUGH, max(share for _, share in trials) - 0.01)
    return next(trial for trial in trials if trial[1] >= wanted)


def _sizes(sides: Floats, strides: tuple[int, ...], count: int) -> list[list[float]]:
    level = np.searchsorted(strides[1:], sides.min(1) / CELLS_ACROSS, "right")
    sizes = np.sqrt(sides.prod(1))
    return [
        _centres(sizes[level == n] if (level == n).any() else np.array([5.0 * stride]), count)
        for n, stride in enumerate(strides)
    ]


def _centres(values: Floats, count: int) -> list[float]:
    """k-means on a log scale, where equal steps cost equal IoU."""
    logs = np.log(values)
    centres = np.quantile(logs, (np.arange(count) + 0.5) / count)
    for _ in range(20):
        nearest = np.abs(logs[:, None] - centres).argmin(1)
        members = np.bincount(nearest, minlength=count)
        means = np.bincount(nearest, logs, count) / members.clip(1)
        centres = np.where(members > 0, means, centres)
    return [float(f"{value:.3g}") for value in np.exp(centres)]
