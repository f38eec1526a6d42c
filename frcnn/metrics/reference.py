"""COCO's figures from pycocotools itself, given its input in a form that it cannot misread."""

import io
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from frcnn.annotations import Annotations, Results
from frcnn.metrics.matching import detection_cap, image_ranks
from frcnn.metrics.overlaps import Floats, box_areas, to_xywh


def reference_tables(annotations: Annotations, results: Results) -> tuple[Floats, Floats]:
    """AP [classes, bands, IoUs] and recall [classes, bands, IoUs, caps]; NaN without objects."""
    ranks = image_ranks(annotations)
    with redirect_stdout(io.StringIO()):
        truth = _index(
            image_id=ranks[annotations.image_index],
            category_id=annotations.labels,
            bbox=to_xywh(annotations.boxes),
            # It has no flag for a difficult object, but ignores one that is in no size band.
            area=np.where(annotations.difficult, -1, annotations.areas),
            iscrowd=annotations.crowd,
        )
        found = _index(
            image_id=ranks[results.image_index],
            category_id=results.labels,
            bbox=to_xywh(results.boxes),
            area=box_areas(results.boxes),
            score=results.scores,
        )
        evaluation = COCOeval(truth, found, "bbox")
        evaluation.params.imgIds = list(range(len(annotations)))
        evaluation.params.catIds = list(range(len(annotations.classes)))
        evaluation.params.maxDets = [1, 10, detection_cap(annotations)]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., -1].mean(axis=1).transpose(1, 2, 0)
    recall = evaluation.eval["recall"].transpose(1, 2, 0, 3)
    return np.where(precision < 0, np.nan, precision), np.where(recall < 0, np.nan, recall)


def _index(**columns: NDArray[Any]) -> COCO:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    index = COCO()
    index.dataset = {
        "categories": [],
        # Ids start at 1, because it takes a match with id 0 for no match.
        "annotations": [
            dict(zip(columns, row, strict=True), id=n) for n, row in enumerate(rows, 1)
        ],
    }
    index.createIndex()
    return index
