"""What is wrong with each false detection at IoU 0.5, and what each kind of error costs.

The method follows TIDE (Bolya et al., 2020).
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from frcnn.metrics.matching import IOUS, Matching, class_slices
from frcnn.metrics.overlaps import Flags, Ints, best_pairs
from frcnn.metrics.precision import (
    COCO_RECALLS,
    FALSE,
    IGNORED,
    TRUE,
    Outcomes,
    average_precision,
    defined_mean,
)

KINDS = ("class", "position", "duplicate", "background", "missed")
CLASS, POSITION, DUPLICATE, BACKGROUND, MISSED = range(len(KINDS))
NOTHING = -1


@dataclass(frozen=True)
class Mistakes:
    matching: Matching
    kind: Ints  # [D] an index into KINDS; NOTHING for a detection that is not false
    target: Ints  # [D] the object that a false detection was aiming at, or NOTHING

    @classmethod
    def of(cls, matching: Matching) -> "Mistakes":
        pairs, same = matching.pairs, matching.same_class
        false = matching.outcomes[0, 0] == FALSE
        kind, target = np.where(false, BACKGROUND, NOTHING), np.full(len(false), NOTHING)
        relevant, close = (
            false[pairs.detection] & matching.counted[0, pairs.object],
            pairs.iou >= IOUS[0],
        )
        rules = {POSITION: same & ~close, CLASS: ~same & close, DUPLICATE: same & close}
        for name, applies in rules.items():  # later rules win
            best = best_pairs(pairs.where(relevant & applies))
            kind[best.detection], target[best.detection] = name, best.object
        return cls(matching, kind, target)

    def costs(self) -> dict[str, dict[str, float | int | None]]:
        """For each kind: how many there are, and the AP50 gained by putting it alone right."""
        matching = self.matching
        missed = matching.counted[0] & ~matching.found()
        missed[self.target[np.isin(self.kind, (CLASS, POSITION))]] = False
        objects = matching.object_counts[0]
        spared = np.bincount(matching.annotations.labels[missed], minlength=len(objects))
        as_it_is = matching.results.labels, matching.outcomes[0, 0]
        before = self._ap50(*as_it_is, objects)
        after = [self._ap50(*self._corrected(kind), objects) for kind in range(MISSED)]
        after.append(self._ap50(*as_it_is, objects - spared))
        counts = [*(np.sum(self.kind == kind) for kind in range(MISSED)), missed.sum()]
        return {
            name: {"count": int(count), "AP50_cost": max(0.0, fixed - before)}
            for name, count, fixed in zip(KINDS, counts, after, strict=True)
        }

    def confusion(self, shown: Flags) -> Counter[tuple[int, int]]:
        """Counts of (an object's class, the class that it was given), where either is NOTHING."""
        matching = self.matching
        true_labels, labels = matching.annotations.labels, matching.results.labels
        found = matching.found(shown)
        given = np.where(found, true_labels, NOTHING)
        confused = self._best_for_each_object(shown & (self.kind == CLASS), ~found)
        given[self.target[confused]] = labels[confused]
        spare = shown & (self.kind != NOTHING)
        spare[confused] = False
        counted = matching.counted[0]
        cells = Counter(zip(true_labels[counted].tolist(), given[counted].tolist(), strict=True))
        return cells + Counter((NOTHING, label) for label in labels[spare].tolist())

    def unexplained(self, shown: Flags) -> Ints:
        """False detections that are near no labelled object, the most confident first."""
        alone = shown & (self.kind == BACKGROUND)
        alone[self.matching.pairs.detection] = False
        return self._best_first(alone)

    def _corrected(self, kind: int) -> tuple[Ints, Outcomes]:
        """Errors of this kind vanish, except that the best on an unfound object becomes true."""
        matching = self.matching
        labels, outcomes = matching.results.labels.copy(), matching.outcomes[0, 0].copy()
        outcomes[self.kind == kind] = IGNORED
        if kind in (CLASS, POSITION):
            saved = self._best_for_each_object(self.kind == kind, ~matching.found())
            labels[saved], outcomes[saved] = matching.annotations.labels[self.target[saved]], TRUE
        return labels, outcomes

    def _best_first(self, detections: Flags) -> Ints:
        rows = np.flatnonzero(detections)
        return rows[np.argsort(-self.matching.results.scores[rows], kind="stable")]

    def _best_for_each_object(self, detections: Flags, objects: Flags) -> Ints:
        rows = self._best_first(detections)
        rows = rows[objects[self.target[rows]]]
        return rows[np.unique(self.target[rows], return_index=True)[1]]

    def _ap50(self, labels: Ints, outcomes: Outcomes, objects: Ints) -> float:
        if not np.array_equal(labels, self.matching.results.labels):
            order = np.lexsort((-self.matching.results.scores, labels))
            labels, outcomes = labels[order], outcomes[order]
        figures = np.array(
            [
                average_precision(outcomes[rows], count, COCO_RECALLS) if count else 1.0
                for rows, count in zip(class_slices(labels, len(objects)), objects, strict=True)
            ]
        )
        return defined_mean(figures[self.matching.object_counts[0] > 0]) or 0.0
