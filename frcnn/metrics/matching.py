"""Deciding which detections are true, by COCO's rules and by VOC's."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from frcnn.annotations import Annotations, Results
from frcnn.errors import UserError
from frcnn.metrics.overlaps import (
    Flags,
    Floats,
    Ints,
    Pairs,
    best_pairs,
    box_areas,
    find_pairs,
    ranks_within,
    run_starts,
)
from frcnn.metrics.precision import FALSE, IGNORED, TRUE, Outcomes

COCO_CAP = 100
IOUS = np.linspace(0.5, 0.95, 10)
# Areas of all, small, medium and large objects. Both ends belong to a band.
SIZE_BANDS = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])


def detection_cap(annotations: Annotations) -> int:
    """COCO's 100, or the most objects in an image, rounded up to hundreds."""
    most = int(np.diff(annotations.offsets).max(initial=1))
    return -(-most // COCO_CAP) * COCO_CAP


def image_ranks(annotations: Annotations) -> Ints:
    """[N] each image's place in the order of ids, which breaks COCO's ties between scores."""
    keys = [(isinstance(image_id, str), image_id) for image_id in annotations.image_ids]
    return np.argsort(sorted(range(len(keys)), key=keys.__getitem__))


def class_slices(sorted_labels: Ints, classes: int) -> list[slice]:
    edges = np.searchsorted(sorted_labels, range(classes + 1))
    return [slice(start, stop) for start, stop in pairwise(edges)]


def check_finite(annotations: Annotations, results: Results) -> None:
    finite = np.isfinite(results.boxes).all(axis=1) & np.isfinite(results.scores)
    if not finite.all():
        file = annotations.files[results.image_index[finite.argmin()]]
        raise UserError(
            f"{np.sum(~finite)} detections have a box or score that is not a finite number, the "
            f"first on {file}. They cannot be scored; check whether the model has diverged."
        )


@dataclass(frozen=True)
class Matching:
    """Detections set against a split's objects. Each part is worked out when first needed."""

    annotations: Annotations
    results: Results  # by class, then best first, as COCO ranks them
    given_order: Ints  # [D] where each stood before, which breaks VOC's ties

    @classmethod
    def of(cls, annotations: Annotations, results: Results) -> "Matching":
        check_finite(annotations, results)
        images = image_ranks(annotations)[results.image_index]
        order = np.lexsort((images, -results.scores, results.labels))
        return cls(
            annotations, Results(*(column[order] for column in vars(results).values())), order
        )

    @cached_property
    def class_rows(self) -> list[slice]:
        """The detections of each class."""
        return class_slices(self.results.labels, len(self.annotations.classes))

    @cached_property
    def groups(self) -> Ints:
        """[D] equal for detections of one class in one image."""
        return self.results.labels * len(self.annotations) + self.results.image_index

    @cached_property
    def ranks(self) -> Ints:
        """[D] each detection's place in its group."""
        return ranks_within(self.groups)

    @cached_property
    def pairs(self) -> Pairs:
        return find_pairs(self.annotations, self.results)

    @cached_property
    def same_class(self) -> Flags:
        """For each of `pairs`, whether the detection names the object's class."""
        labels = self.results.labels[self.pairs.detection]
        return labels == self.annotations.labels[self.pairs.object]

    @cached_property
    def counted(self) -> Flags:
        """[bands, M] the objects that must be found in each size band."""
        return _in_bands(self.annotations.areas) & ~self.annotations.ignore

    @cached_property
    def object_counts(self) -> Ints:
        """[bands, classes]"""
        labels, classes = self.annotations.labels, len(self.annotations.classes)
        return np.array([np.bincount(labels[band], minlength=classes) for band in self.counted])

    @property
    def outcomes(self) -> Outcomes:
        """[bands, IoUs, D] by COCO's rules."""
        return self._coco[0]

    @property
    def found_object(self) -> Ints:
        """[D] the object that a detection takes at IoU 0.5; meaningful where it is true."""
        return self._coco[1]

    @cached_property
    def _coco(self) -> tuple[Outcomes, Ints]:
        capped = self.ranks < detection_cap(self.annotations)
        unmatched = np.where(_in_bands(box_areas(self.results.boxes)) & capped, FALSE, IGNORED)
        outcomes = np.repeat(unmatched.astype(np.int8)[:, None], len(IOUS), axis=1)
        found_object = np.zeros(len(capped), np.int64)
        close = self.same_class & (self.pairs.overlap >= IOUS[0]) & capped[self.pairs.detection]
        free = np.ones((len(self.annotations.labels), *outcomes.shape[:2]), bool)
        for pairs in _turns(self.pairs.where(close), self.groups):
            won = _take_best(pairs, free, self.counted.T)
            free[pairs.object] &= ~won | self.annotations.crowd[pairs.object, None, None]
            pair, band, iou = np.nonzero(won)
            counted = self.counted[band, pairs.object[pair]]
            outcomes[band, iou, pairs.detection[pair]] = np.where(counted, TRUE, IGNORED)
            found_object[pairs.detection[won[:, 0, 0]]] = pairs.object[won[:, 0, 0]]
        return outcomes, found_object

    def voc_outcomes(self, iou: float = 0.5) -> Outcomes:
        """[D] by VOC's rules: a detection takes its best object, even one that is taken."""
        best = best_pairs(self.pairs.where(self.same_class & (self.pairs.iou > iou)))
        outcomes = np.full(len(self.given_order), FALSE, np.int8)
        outcomes[best.detection[np.unique(best.object, return_index=True)[1]]] = TRUE
        outcomes[best.detection[self.annotations.ignore[best.object]]] = IGNORED
        return outcomes

    def found(self, among: Flags | bool = True) -> Flags:
        """[M] the objects that these detections find at IoU 0.5."""
        taken = self.found_object[(self.outcomes[0, 0] == TRUE) & among]
        return np.bincount(taken, minlength=len(self.annotations.labels)) > 0


def _in_bands(areas: Floats) -> Flags:
    return (areas >= SIZE_BANDS[:, :1]) & (areas <= SIZE_BANDS[:, 1:])


def _turns(pairs: Pairs, groups: Ints) -> list[Pairs]:
    """The pairs of every group's first detection, then those of every second one, and so on.

    Groups share no objects, so a turn's detections can all choose at once. Each detection's pairs
    come together, the one that it prefers last.
    """
    detections, owner = np.unique(pairs.detection, return_inverse=True)
    turn = ranks_within(groups[detections])[owner]
    order = np.lexsort((pairs.object, pairs.overlap, turn * len(detections) + owner))
    return [pairs.where(rows) for rows in np.split(order, run_starts(turn[order]))[1:]]


def _take_best(pairs: Pairs, free: Flags, counted: Flags) -> Flags:
    """[pairs, bands, IoUs] each detection's choice: a counted object before an ignored one."""
    allowed = free[pairs.object] & (pairs.overlap[:, None, None] >= IOUS)
    place = np.arange(1, len(allowed) + 1, dtype=np.int32)[:, None]
    merit = allowed * np.where(counted[pairs.object], place + len(allowed), place)[:, :, None]
    starts = run_starts(pairs.detection)
    best = np.maximum.reduceat(merit, starts, axis=0)
    return allowed & (merit == np.repeat(best, np.diff(starts, append=len(merit)), axis=0))
