from dataclasses import replace

import numpy as np
import pytest

from frcnn.annotations import Results
from frcnn.data.selection import subset
from frcnn.metrics import bootstrap
from frcnn.metrics.bootstrap import fingerprint, interval, resample
from frcnn.metrics.matching import Matching
from frcnn.metrics.scoring import score, summarise
from tests.metrics.cases import simulated


def test_intervals_cover_the_true_figure():
    truth = score(*simulated(10_000, images=30_000, noise=0.05))
    truth = truth["coco"] | truth["voc"]
    covered = []
    for seed in range(600):
        matching = Matching.of(*simulated(seed, images=60, noise=0.05))
        metrics = summarise(matching)
        figures = metrics["coco"] | metrics["voc"]
        bounds = {key: interval(figures[key], draws) for key, draws in resample(matching).items()}
        covered.append([low <= truth[key] <= high for key, (low, high) in bounds.items()])
    shares = np.mean(covered, axis=0)
    assert ((shares >= 0.9) & (shares <= 0.98)).all(), shares


@pytest.mark.parametrize("draw", [0, 199])
def test_a_draw_scores_as_the_repeated_pictures_would(draw, monkeypatch):
    monkeypatch.setattr(bootstrap, "_CELLS_AT_ONCE", 2000)
    annotations, results = simulated(1, images=20)
    annotations = replace(annotations, crowd=np.arange(len(annotations.labels)) % 9 == 0)
    images = np.repeat(np.arange(20), bootstrap._draws(annotations)[:, draw])
    place, rows = np.nonzero(images[:, None] == results.image_index)
    repeated = Results(place, results.boxes[rows], results.scores[rows], results.labels[rows])
    metrics = score(replace(subset(annotations, images), image_ids=tuple(range(20))), repeated)
    for key, draws in resample(Matching.of(annotations, results)).items():
        assert draws[draw] == pytest.approx((metrics["coco"] | metrics["voc"])[key])


def test_the_fingerprint_follows_the_objects_and_not_their_order_or_folder():
    annotations, _ = simulated(0)
    reordered = subset(annotations, np.arange(len(annotations))[::-1])
    moved = replace(reordered, classes=reordered.classes[::-1], labels=2 - reordered.labels)
    assert fingerprint(replace(moved, files=("x",) * len(moved))) == fingerprint(annotations)
    assert fingerprint(replace(annotations, boxes=annotations.boxes + 1)) != fingerprint(
        annotations
    )
