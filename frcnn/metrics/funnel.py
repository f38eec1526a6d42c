"""Where in the detector each object is lost, and the override that would help."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.config.model import ModelConfig
from frcnn.config.section import Tree, to_flat
from frcnn.metrics.matching import Matching
from frcnn.metrics.overlaps import Flags, Ints

STAGES = ("anchor", "proposed", "proposal_kept", "classified", "located", "detection_kept")
ANCHOR, PROPOSED, PROPOSAL_KEPT, CLASSIFIED, LOCATED, DETECTION_KEPT, FOUND = range(7)
SIZES = ("small", "medium", "large")
ANCHOR_IOU = 0.3  # below this, training would take an object's best anchor for background
COVER_IOU = 0.5
_SMALL_SIDE = 24  # resized pixels; smaller objects gain more from larger pictures than anything


class Trace(NamedTuple):
    """One row an object. The rows of a whole split are in the order of its annotations."""

    lost_at: Ints  # [M] the stage after the last that it passed; FOUND if it passed all
    sides: NDArray[np.floating]  # [M, 2] its width and height after resizing
    recovered: Flags  # [M, trials] whether it passed that stage under each of `trials`

    @classmethod
    def join(cls, parts: Sequence["Trace"]) -> "Trace":
        return cls._make(np.concatenate(column) for column in zip(*parts, strict=True))


def trials(config: ModelConfig) -> list[tuple[int, Tree]]:
    """Overrides that need no training, so that a stage can be tried again with each.

    Of two that recover about as many objects, the earlier is suggested.
    """
    rpn, test = config.rpn, config.test
    more = {"rpn.test_top_n": _raised(rpn.test_top_n, 1000)}
    changes: list[tuple[int, Tree]] = [
        (PROPOSAL_KEPT, more),
        (PROPOSAL_KEPT, more | {"rpn.test_pre_nms": _raised(rpn.test_pre_nms, 1000)}),
        (PROPOSAL_KEPT, more | {"rpn.nms_iou": max(rpn.nms_iou, 0.85)}),
        (PROPOSAL_KEPT, {"rpn.min_size": min(rpn.min_size, 0.001), "rpn.min_score": 0.0}),
        (CLASSIFIED, {"test.min_score": min(test.min_score, 0.01)}),
        (DETECTION_KEPT, {"test.max_detections": _raised(test.max_detections, 300)}),
        (DETECTION_KEPT, {"test.nms_iou": max(test.nms_iou, 0.7)}),
    ]
    return [(stage, news) for stage, keys in changes if (news := _differing(config, keys))]


def summarise_funnel(matching: Matching, trace: Trace, config: ModelConfig) -> dict[str, Any]:
    """For each stage: the objects lost there, by class and size, and what to try."""
    annotations, counted = matching.annotations, matching.counted[0]
    # The scorer has the last word: two objects cannot share one detection.
    lost_at = np.where(matching.found(), FOUND, np.minimum(trace.lost_at, DETECTION_KEPT))
    size = matching.counted[1:].argmax(axis=0)
    stages = {}
    for stage, name in enumerate(STAGES):
        lost = counted & (lost_at == stage)
        overrides, recovers = _best_trial(stage, trace.recovered[lost], config)
        if lost.any() and not overrides:
            overrides = _for_training(stage, trace.sides[lost], trace.sides[counted], config)
        stages[name] = {
            "passed": int(np.sum(counted & (lost_at > stage))),
            "lost": int(lost.sum()),
            "lost_by_size": _tally(SIZES, size[lost]),
            "lost_by_class": _tally(annotations.classes, annotations.labels[lost]),
            "overrides": [f"model.{key}={_typed(value)}" for key, value in overrides.items()],
            "recovers": recovers,  # None where the overrides need a new training run
        }
    return {
        "objects": int(counted.sum()),
        "by_size": _tally(SIZES, size[counted]),
        "stages": stages,
    }


def _best_trial(stage: int, recovered: Flags, config: ModelConfig) -> tuple[Tree, int | None]:
    tried = [
        (overrides, int(count))
        for (of_stage, overrides), count in zip(trials(config), recovered.sum(axis=0), strict=True)
        if of_stage == stage and count > len(recovered) / 10
    ]
    most = max((count for _, count in tried), default=0)
    return next(
        ((overrides, count) for overrides, count in tried if count >= 0.9 * most), ({}, None)
    )


def _for_training(stage: int, lost: NDArray, every: NDArray, config: ModelConfig) -> Tree:
    """Overrides for a new run, from the sides of the objects lost here and of all objects."""
    larger = {
        f"input.{key}": min(16384, round(getattr(config.input, key) * 1.5))
        for key in ("short_side", "long_side")
    }
    typical = np.median(np.sqrt(lost.prod(axis=1)))
    if stage == ANCHOR:
        return larger if typical < config.strides[0] else _fitted_anchors(every, config) or larger
    if stage != DETECTION_KEPT and typical < _SMALL_SIDE:
        return larger
    otherwise: dict[int, Tree] = {
        PROPOSED: {"rpn.positive_iou": min(config.rpn.positive_iou, 0.5)},
        LOCATED: {"roi.cascade_ious": config.roi.cascade_ious or [0.6, 0.7], "roi.dynamic": False},
        DETECTION_KEPT: {"roi.iou_aware_scores": True},
    }
    return _differing(config, otherwise.get(stage, {}))


def _fitted_anchors(sides: NDArray, config: ModelConfig) -> Tree:
    """As many sizes and ratios as before, spread over those of the objects."""
    width, height = sides.astype(np.float64).clip(1).T
    now = config.anchors
    sizes = _spread(np.sqrt(width * height), np.size(now.sizes))
    ratios = _spread(height / width, len(now.ratios))
    fitted = {"anchors.sizes": sizes.round().astype(int).reshape(len(now.sizes), -1).tolist()}
    if ratios[0] < min(now.ratios) / 1.5 or ratios[-1] > max(now.ratios) * 1.5:
        fitted["anchors.ratios"] = [float(f"{ratio:.2g}") for ratio in ratios]
    # A new run that is given sizes does not fit its maps, so it must be told these too.
    maps = {
        "backbone.strides": config.backbone.strides,
        "neck.extra_levels": config.neck.extra_levels,
    }
    changes = _differing(config, fitted)
    return changes and changes | _differing(ModelConfig(), maps)


def _spread(values: NDArray, count: int) -> NDArray:
    """The middles of `count` equal steps, on a log scale, across all but the outliers."""
    low, high = np.percentile(values, (2, 98))
    return np.geomspace(low, high, 2 * count + 1)[1::2]


def _raised(count: int, least: int) -> int:
    return min(max(2 * count, least), 1_000_000)


def _differing(config: ModelConfig, overrides: Tree) -> Tree:
    now = to_flat(config)
    return {key: value for key, value in overrides.items() if json.loads(_typed(value)) != now[key]}


def _typed(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _tally(names: Sequence[str], indices: Ints) -> dict[str, int]:
    return {names[index]: int(count) for index, count in enumerate(np.bincount(indices)) if count}
