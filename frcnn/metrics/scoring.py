"""The figures of `metrics.json`: COCO's twelve and VOC's two, overall and for each class."""

from typing import Any

import numpy as np

from frcnn.annotations import Annotations, Results
from frcnn.config.run import Scorer
from frcnn.metrics.matching import IOUS, SIZE_BANDS, Matching, check_finite, detection_cap
from frcnn.metrics.overlaps import Floats, find_pairs, ranks_within
from frcnn.metrics.precision import (
    COCO_RECALLS,
    TRUE,
    VOC07_RECALLS,
    average_precision,
    defined_mean,
)

Metrics = dict[str, Any]
PROPOSAL_COUNTS = (100, 300, 1000)


def score(annotations: Annotations, results: Results, scorer: Scorer = "fast") -> Metrics:
    """Fractions in 0..1, or None where there is no object to define one."""
    return summarise(Matching.of(annotations, results), scorer)


def summarise(matching: Matching, scorer: Scorer = "fast") -> Metrics:
    annotations = matching.annotations
    if scorer == "pycocotools":
        from frcnn.metrics.reference import reference_tables

        coco = _coco_figures(*reference_tables(annotations, matching.results))
    else:
        coco = _coco_figures(*_coco_tables(matching))
    voc = voc_figures(matching)
    per_class = {
        name: {key: defined_mean(values[label]) for key, values in (coco | voc).items()}
        for label, name in enumerate(annotations.classes)
    }
    return {
        "coco": {key: defined_mean(values) for key, values in coco.items()},
        "voc": {key: defined_mean(values) for key, values in voc.items()},
        "per_class": per_class,
        "images": len(annotations),
        "max_detections": detection_cap(annotations),
    }


def voc_figures(matching: Matching, iou: float = 0.5) -> dict[str, Floats]:
    """Each class's 11-point and all-point AP."""
    outcomes, scores = matching.voc_outcomes(iou), matching.results.scores
    classes = [
        (outcomes[rows][np.lexsort((matching.given_order[rows], -scores[rows]))], objects)
        for rows, objects in zip(matching.class_rows, matching.object_counts[0], strict=True)
    ]
    return {
        key: np.array([average_precision(ranked, objects, recalls) for ranked, objects in classes])
        for key, recalls in (("mAP07", VOC07_RECALLS), ("mAP", None))
    }


def proposal_recall(annotations: Annotations, proposals: Results) -> dict[str, float | None]:
    """The share of objects that an image's best n proposals cover, averaged over COCO's IoUs."""
    check_finite(annotations, proposals)
    order = np.argsort(-proposals.scores, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = ranks_within(proposals.image_index[order])
    pairs = find_pairs(annotations, proposals, least=IOUS[0])
    recalls = {}
    for count in PROPOSAL_COUNTS:
        kept = pairs.where(ranks[pairs.detection] < count)
        best = np.zeros(len(annotations.labels))
        np.maximum.at(best, kept.object, kept.iou)
        recalls[f"AR{count}"] = defined_mean(best[~annotations.ignore, None] >= IOUS)
    return recalls


def _coco_tables(matching: Matching) -> tuple[Floats, Floats]:
    """AP [classes, bands, IoUs] and recall [classes, bands, IoUs, caps]; NaN without objects."""
    shape = (len(matching.class_rows), len(SIZE_BANDS), len(IOUS))
    precision, recall = np.full(shape, np.nan), np.full((*shape, 3), np.nan)
    for band, label in np.argwhere(matching.object_counts):
        rows, objects = matching.class_rows[label], matching.object_counts[band, label]
        outcomes = matching.outcomes[band, :, rows]
        precision[label, band] = [average_precision(at, objects, COCO_RECALLS) for at in outcomes]
        for index, cap in enumerate((1, 10, np.inf)):
            hits = (outcomes == TRUE) & (matching.ranks[rows] < cap)
            recall[label, band, :, index] = np.count_nonzero(hits, axis=1) / objects
    return precision, recall


def _coco_figures(precision: Floats, recall: Floats) -> dict[str, Floats]:
    """What each figure is the mean of, with classes along the first axis."""
    sizes = list(enumerate("sml", start=1))
    return {
        "AP": precision[:, 0],
        "AP50": precision[:, 0, 0],
        "AP75": precision[:, 0, 5],
        **{f"AP{size}": precision[:, band] for band, size in sizes},
        **{f"AR{cap}": recall[:, 0, :, index] for index, cap in enumerate((1, 10, 100))},
        **{f"AR{size}": recall[:, band, :, -1] for band, size in sizes},
    }
