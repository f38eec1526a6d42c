from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from frcnn.annotations import Results
from frcnn.errors import UserError
from frcnn.metrics import overlaps
from frcnn.metrics.matching import detection_cap
from frcnn.metrics.scoring import proposal_recall, score
from frcnn.metrics.thresholds import choose_thresholds
from tests.metrics.cases import fed_back, results_of, simulated, split_of

SCORERS = ["fast", "pycocotools"]
HERE, THERE, NOWHERE = (0, 0, 40, 40), (100, 100, 140, 140), (300, 300, 340, 340)


def awkward_case(seed):
    """COCO rows on a coarse grid: tied scores and IoUs, edges of bands, crowds, empty images."""
    random = np.random.default_rng(seed)
    ids = random.permutation(50)[:5].tolist()
    step, shift = random.choice([16, 32, 9.6]), random.choice([0, 0.1, 0.37])

    def rows(count, images):
        boxes = np.hstack([random.integers(0, 3, (count, 2)), random.integers(0, 6, (count, 2))])
        return [
            {
                "image_id": int(random.choice(images)),
                "category_id": int(random.integers(1, 3)),
                "bbox": box,
            }
            for box in (boxes * step + [shift, shift, 0, 0]).round(2).tolist()
        ]

    objects = sorted(
        rows(random.integers(1, 40), ids[:4]), key=lambda row: ids.index(row["image_id"])
    )
    for number, row in enumerate(objects, 1):
        area = row["bbox"][2] * row["bbox"][3] * random.choice([1, 1, 0.5])
        row |= {"id": number, "area": area, "iscrowd": int(random.random() < 0.15)}
    found = rows(random.integers(1, 120), ids[1:]) + rows(260 * (seed % 10 == 0), ids[1:2])
    return ids, objects, [row | {"score": int(random.integers(8)) / 8} for row in found]


def as_arrays(ids, objects, found):
    def corners(row):
        x, y, width, height = row["bbox"]
        return x, y, x + width, y + height

    annotations = split_of(
        [[(o["category_id"] - 1, *corners(o)) for o in objects if o["image_id"] == i] for i in ids],
        image_ids=tuple(ids),
        areas=np.array([row["area"] for row in objects]),
        crowd=np.array([row["iscrowd"] for row in objects], bool),
    )
    rows = [
        (ids.index(d["image_id"]), d["category_id"] - 1, d["score"], *corners(d)) for d in found
    ]
    return annotations, results_of(*rows)


@pytest.mark.parametrize("seed", range(60))
def test_equals_pycocotools(seed):
    ids, objects, found = awkward_case(seed)
    ours = score(*as_arrays(ids, objects, found))["coco"]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in ids],
        "categories": [{"id": number} for number in (1, 2, 3)],
        "annotations": objects,
    }
    truth.createIndex()
    oracle = COCOeval(truth, truth.loadRes(found), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert [-1 if v is None else v for v in ours.values()] == pytest.approx(oracle.stats, abs=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_both_scorers_agree_on_each_class_with_difficult_objects(seed):
    annotations, results = as_arrays(*awkward_case(seed))
    annotations = replace(annotations, difficult=np.arange(len(annotations.labels)) % 4 == 1)
    fast, slow = (score(annotations, results, scorer)["per_class"] for scorer in SCORERS)
    for name in annotations.classes:
        assert fast[name] == pytest.approx(slow[name], abs=1e-12)


def dense_iou(annotations, results):
    boxes = [overlaps.to_xywh(of.boxes) for of in (results, annotations)]
    same_image = results.image_index[:, None] == annotations.image_index
    return mask.iou(*boxes, [0] * len(annotations.labels)) * same_image


def plain_voc(annotations, results, label):
    """The devkit's loop: 11-point and all-point AP."""
    iou = dense_iou(annotations, results) * (annotations.labels == label)
    taken, true = defaultdict(int), []
    for row in sorted(
        np.flatnonzero(results.labels == label), key=lambda row: -results.scores[row]
    ):
        best = iou[row].argmax()
        if iou[row, best] <= 0.5:
            true.append(False)
        elif not annotations.ignore[best]:
            true.append(taken[best] == 0)
            taken[best] += 1
    objects = np.sum((annotations.labels == label) & ~annotations.ignore)
    if not objects:
        return None, None
    recall, precision = np.cumsum(true) / objects, np.cumsum(true) / np.arange(1, len(true) + 1)
    eleven = np.mean([precision[recall >= step].max(initial=0) for step in np.arange(0, 1.1, 0.1)])
    return eleven, sum(precision[rank:].max() for rank in np.flatnonzero(true)) / objects


@pytest.mark.parametrize("seed", range(30))
def test_voc_equals_a_plain_loop(seed):
    annotations, results = as_arrays(*awkward_case(seed))
    annotations = replace(annotations, difficult=annotations.crowd, crowd=annotations.difficult)
    for label, figures in enumerate(score(annotations, results)["per_class"].values()):
        expected = plain_voc(annotations, results, label)
        assert (figures["mAP07"], figures["mAP"]) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_the_sweep_finds_each_overlapping_pair_once(seed, monkeypatch):
    monkeypatch.setattr(overlaps, "_PAIRS_AT_ONCE", 7)
    annotations, results = simulated(seed, images=6)
    results.boxes[::5] += (-400, 0, 400, 0)
    pairs = overlaps.find_pairs(annotations, results, least=0.01)
    expected = np.argwhere(dense_iou(annotations, results) >= 0.01).tolist()
    assert sorted(np.column_stack(pairs[:2]).tolist()) == expected


def test_hit_miss_hit():
    results = results_of((0, 0, 0.9, *HERE), (0, 0, 0.8, *NOWHERE), (0, 0, 0.3, *THERE))
    metrics = score(split_of([[(0, *HERE), (0, *THERE)]]), results)
    assert metrics["coco"]["AP50"] == pytest.approx(0.8350, abs=5e-5)
    assert metrics["voc"] == pytest.approx({"mAP07": 0.8485, "mAP": 0.8333}, abs=5e-5)
    assert metrics["coco"]["APs"] is None
    assert set(metrics["per_class"]["b"].values()) == {None}


@pytest.mark.parametrize("scorer", SCORERS)
@pytest.mark.parametrize(("objects", "cap"), [(1, 100), (100, 100), (150, 200)])
def test_labels_fed_back_score_one_however_many(objects, cap, scorer):
    annotations = split_of([[(0, 10 * n, 0, 10 * n + 8, 8) for n in range(objects)], []])
    metrics = score(annotations, fed_back(annotations), scorer)
    assert metrics["max_detections"] == detection_cap(annotations) == cap
    figures = [metrics["coco"]["AP"], metrics["coco"]["AR100"], *metrics["voc"].values()]
    assert figures == pytest.approx([1] * 4)


@pytest.mark.parametrize("scorer", SCORERS)
def test_no_detections_score_zero_and_no_objects_score_nothing(scorer):
    metrics = score(split_of([[(0, *HERE)]]), results_of(), scorer)
    assert metrics["coco"]["AP"] == metrics["voc"]["mAP"] == 0
    metrics = score(split_of([[]]), results_of((0, 0, 0.9, *HERE)), scorer)
    assert set((metrics["coco"] | metrics["voc"]).values()) == {None}


@pytest.mark.parametrize("flag", ["crowd", "difficult"])
@pytest.mark.parametrize("extra", [[], [(0, 0, 0.95, *THERE)]])
def test_ignored_regions_cost_nothing_found_or_not(flag, extra):
    annotations = split_of([[(0, *HERE), (0, *THERE)]], **{flag: np.array([False, True])})
    metrics = score(annotations, results_of((0, 0, 0.9, *HERE), *extra))
    assert metrics["coco"]["AP"] == metrics["voc"]["mAP"] == 1


@pytest.mark.parametrize("row", [(0, 0, 0.9, np.nan, 0, 9, 9), (0, 0, np.inf, *HERE)])
def test_detections_that_are_not_finite_are_an_error(row):
    with pytest.raises(UserError, match="not a finite number.*0.jpg"):
        score(split_of([[(0, *HERE)]]), results_of(row))


def test_the_order_of_detections_changes_nothing():
    annotations, results = simulated(0)
    reversed_results = Results(*(column[::-1] for column in vars(results).values()))
    assert score(annotations, reversed_results) == score(annotations, results)


def test_proposal_recall_counts_the_best_n_of_each_image():
    annotations = split_of([[(1, *HERE), (2, *THERE)], [(0, *HERE)], [(0, *HERE)]])
    clutter = [(0, 0, 0.5, *NOWHERE)] * 200
    covering = [(0, 0, 0.1, *THERE), (0, 0, 0.9, *HERE), (1, 0, 0.2, 0, 0, 40, 29)]  # IoU 0.725
    recalls = proposal_recall(annotations, results_of(*covering, *clutter))
    assert recalls == pytest.approx({"AR100": 1.5 / 4, "AR300": 2.5 / 4, "AR1000": 2.5 / 4})


def test_thresholds_part_true_from_false_and_rare_classes_share_one():
    annotations = split_of([[(0, *HERE), (1, *THERE)]] * 6 + [[(2, *HERE)]], classes="abcd")
    rows = [(0, 0.9, *HERE), (0, 0.7, *NOWHERE), (1, 0.4, *THERE), (1, 0.2, *NOWHERE)]
    results = results_of(
        *((image, *row) for image in range(6) for row in rows), (6, 2, 0.99, *HERE)
    )
    assert choose_thresholds(annotations, results) == pytest.approx((0.8, 0.3, 0.3, 0.3))
    assert choose_thresholds(annotations, results_of()) == (0.5,) * 4
