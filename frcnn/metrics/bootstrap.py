"""How far a figure would move on another sample of pictures."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

from frcnn.annotations import Annotations
from frcnn.metrics.matching import IOUS, Matching, image_ranks
from frcnn.metrics.overlaps import Floats, Ints
from frcnn.metrics.precision import COCO_RECALLS, IGNORED, TRUE, Outcomes, area_under_curve

_DRAWS, _DRAWS_IF_LARGE = 200, 64  # the latter still fixes a standard error to within a tenth
_LARGE = 20_000  # objects
_Z95 = 1.96
_CELLS_AT_ONCE = 1 << 22
Interval = tuple[float, float]


def resample(matching: Matching) -> dict[str, Floats]:
    """Figures [draws] on the split's pictures, drawn with replacement.

    The draws depend on the split alone, so the figures of two runs on it form pairs.
    """
    annotations = matching.annotations
    weights = _draws(annotations)
    count = weights.shape[1]
    outcomes = np.vstack([matching.outcomes[0], matching.voc_outcomes()])
    images, labels = (
        of[matching.counted[0]] for of in (annotations.image_index, annotations.labels)
    )
    totals = np.zeros((2, len(outcomes), count))
    classes_drawn = np.zeros(count)
    for label in np.unique(labels):
        rows = matching.class_rows[label]
        objects = weights[images[labels == label]].sum(axis=0)
        classes_drawn += objects > 0
        step = max(1, _CELLS_AT_ONCE // (rows.stop - rows.start + 1))
        for draws in (slice(start, start + step) for start in range(0, count, step)):
            drawn = weights[:, draws][matching.results.image_index[rows]]
            totals[..., draws] += _weighted_figures(outcomes[:, rows], drawn, objects[draws])
    precision, recall = totals[..., classes_drawn > 0] / classes_drawn[classes_drawn > 0]
    return {
        "AP": precision[:-1].mean(axis=0),
        "AP50": precision[0],
        "AP75": precision[5],
        "AR100": recall[:-1].mean(axis=0),
        "mAP": precision[-1],
    }


def interval(figure: float, resampled: ArrayLike, lowest: float = 0.0) -> Interval:
    """95%: 1.96 standard errors each way, and on one side the bias as well.

    A small sample flatters interpolated precision, so the plain percentile interval lies too
    high. In simulations, resampling shows about half of that bias.
    """
    draws = np.asarray(resampled)
    unbiased, margin = figure - 2 * (draws.mean() - figure), _Z95 * draws.std(ddof=1)
    low, high = min(figure, unbiased) - margin, max(figure, unbiased) + margin
    return float(max(low, lowest)), float(min(high, 1))


def fingerprint(annotations: Annotations) -> str:
    """Equal for two splits of the same objects, wherever they are stored."""
    names, labels = np.unique(
        np.array(annotations.classes)[annotations.labels], return_inverse=True
    )
    images = image_ranks(annotations)[annotations.image_index]
    rows = np.vstack([annotations.boxes.T, annotations.ignore, labels, images])
    heading = repr((len(annotations), names.tolist())).encode()
    return hashlib.sha256(heading + rows[:, np.lexsort(rows)].tobytes()).hexdigest()


def _draws(annotations: Annotations) -> NDArray[np.int32]:
    """[N, draws] how often each picture is drawn."""
    generator, count = np.random.RandomState(0), len(annotations)  # the same in every NumPy
    draws = _DRAWS if len(annotations.labels) < _LARGE else _DRAWS_IF_LARGE
    drawn = (generator.randint(count, size=count) for _ in range(draws))
    weights = np.stack([np.bincount(images, minlength=count) for images in drawn], axis=1)
    return weights.astype(np.int32)[image_ranks(annotations)]


def _weighted_figures(outcomes: Outcomes, weights: NDArray[np.int32], objects: Ints) -> Floats:
    """One class's AP and recall, [2, rules, draws], if each detection counted `weights` times."""
    seen = _running_total(weights)
    figures = np.zeros((2, len(outcomes), len(objects)))
    for rule, ranked in enumerate(outcomes):
        hits, ignored = np.flatnonzero(ranked == TRUE), np.flatnonzero(ranked == IGNORED)
        true = _running_total(weights[hits])
        counted = seen[hits + 1] - _running_total(weights[ignored])[np.searchsorted(ignored, hits)]
        recalls = COCO_RECALLS if rule < len(IOUS) else None
        figures[0, rule] = np.nan_to_num(area_under_curve(true[1:], counted, objects, recalls))
        figures[1, rule] = true[-1] / np.maximum(objects, 1)
    return figures


def _running_total(weights: NDArray[np.int32]) -> NDArray[np.int32]:
    """Row i is the sum of the rows before i."""
    totals = np.zeros((len(weights) + 1, weights.shape[1]), np.int32)
    np.cumsum(weights, axis=0, dtype=np.int32, out=totals[1:])
    return totals
