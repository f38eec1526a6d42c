import numpy as np
import pytest

from frcnn.metrics.matching import Matching
from frcnn.metrics.mistakes import KINDS, NOTHING, Mistakes
from frcnn.metrics.scoring import score
from tests.metrics.cases import fed_back, results_of, split_of

SPLIT = split_of([[(0, 0, 0, 40, 40), (1, 100, 0, 140, 40), (2, 200, 0, 240, 40)]] * 10)
RIGHT = np.column_stack([SPLIT.image_index, SPLIT.labels, fed_back(SPLIT).scores, SPLIT.boxes])
FAULTS = {
    "class": np.column_stack([RIGHT[:, 0], np.choose(SPLIT.labels, (1, 0, 2)), RIGHT[:, 2:]]),
    "position": RIGHT + (0, 0, 0, 20, 0, 20, 0),
    "duplicate": np.vstack([RIGHT, RIGHT]),
    "background": np.vstack([RIGHT, RIGHT + (0, 0, 0.01, 0, 200, 0, 200)]),
    "missed": RIGHT[SPLIT.labels > 0],
}


def mistakes_of(rows):
    return Mistakes.of(Matching.of(SPLIT, results_of(*rows)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_planted_fault_costs_under_its_own_kind_alone(kind):
    lost = 1 - score(SPLIT, results_of(*FAULTS[kind]))["coco"]["AP50"]
    costs = mistakes_of(FAULTS[kind]).costs()
    assert lost > 0.2
    assert {name: cost["AP50_cost"] for name, cost in costs.items() if cost["count"]} == {
        kind: pytest.approx(lost)
    }
    assert sum(cost["AP50_cost"] for cost in costs.values()) == pytest.approx(lost)


def test_confusion_counts_each_object_and_each_shown_detection_once():
    rows = [*FAULTS["class"][3:], (0, 2, 0.9, 300, 300, 340, 340), (0, 2, 0.1, 300, 0, 340, 40)]
    mistakes = mistakes_of(rows)
    shown = mistakes.matching.results.scores > 0.5
    missed = {(label, NOTHING): 1 for label in range(3)}
    assert mistakes.confusion(shown) == {(0, 1): 9, (1, 0): 9, (2, 2): 9, (NOTHING, 2): 1} | missed
    assert mistakes.matching.results.scores[mistakes.unexplained(shown)].tolist() == [0.9]
