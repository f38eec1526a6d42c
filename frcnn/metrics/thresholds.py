"""The scores above which detections are shown. Scoring never uses them."""

import numpy as np

from frcnn.annotations import Annotations, Results
from frcnn.metrics.matching import Matching
from frcnn.metrics.overlaps import Floats
from frcnn.metrics.precision import IGNORED, TRUE, Outcomes

DEFAULT_THRESHOLD = 0.5
_FEWEST_HITS = 5  # with fewer true detections than this, a class's own best threshold is noise


def choose_thresholds(annotations: Annotations, results: Results) -> tuple[float, ...]:
    """Each class's threshold of best F1 at IoU 0.5; a rare class takes that of all together."""
    return best_thresholds(Matching.of(annotations, results))


def best_thresholds(matching: Matching) -> tuple[float, ...]:
    scores, outcomes = matching.results.scores.astype(np.float64), matching.outcomes[0, 0]
    objects = matching.object_counts[0]
    if not np.any(outcomes == TRUE):
        return (DEFAULT_THRESHOLD,) * len(objects)
    order = np.argsort(-scores)
    shared = _best_cut(scores[order], outcomes[order], objects.sum())
    return tuple(
        _best_cut(scores[rows], outcomes[rows], count)
        if np.count_nonzero(outcomes[rows] == TRUE) >= _FEWEST_HITS
        else shared
        for rows, count in zip(matching.class_rows, objects, strict=True)
    )


def _best_cut(scores: Floats, outcomes: Outcomes, objects: int) -> float:
    """The middle of the gap between scores at which F1 is highest."""
    scores, true = scores[outcomes != IGNORED], outcomes[outcomes != IGNORED] == TRUE
    below = np.append(scores[1:], -np.inf)
    f1 = 2 * true.cumsum() / (np.arange(1, len(true) + 1) + objects)
    last = np.argmax(f1 * (scores > below))  # no threshold can part equal scores
    return float(scores[last] + max(below[last], min(scores[last], 0))) / 2
