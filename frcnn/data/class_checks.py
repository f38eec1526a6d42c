"""What can be wrong with classes."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from frcnn.annotations import Annotations
from frcnn.data.dataset import Dataset
from frcnn.data.problems import Problem, listed, warning
from frcnn.data.tree import grouped

_TYPO_LENGTHS = range(5, 40)  # shorter words differ by one letter on purpose: cat, car
_TYPO_SHARE = 0.25  # a misspelling is this much rarer than its word, or more


def class_counts(split: Annotations) -> NDArray[np.int64]:
    return np.bincount(split.labels, minlength=len(split.classes))


def class_warnings(dataset: Dataset, splits: Sequence[Annotations]) -> Iterator[Problem]:
    counts = [class_counts(split) for split in splits]
    total = np.sum(counts, axis=0)
    root = dataset.tree.root
    for common, rare in _look_alikes(dict(zip(dataset.classes, total.tolist(), strict=True))):
        file = _first_use(dataset, splits, dataset.classes.index(rare)) or root
        yield warning(file, f'"{rare}" and "{common}" are two classes; is one a slip?')

    def quoted(chosen: NDArray[np.bool_]) -> str:
        return listed([f'"{dataset.classes[label]}"' for label in np.flatnonzero(chosen)], 20)

    for split, count in zip(splits, counts, strict=True):
        if len(split) and not count.any():
            yield warning(root, f"the split {split.name} has no objects.")
        elif len(split) and (missing := quoted((count == 0) & (total > 0))):
            yield warning(root, f"the split {split.name} has no objects of {missing}.")
    if total.any() and (unused := quoted(total == 0)):
        yield warning(root, f"there are no objects of {unused}.")


def _look_alikes(counts: dict[str, int]) -> list[tuple[str, str]]:
    """(common, rare) pairs that differ in case, spacing, a plural, or one letter."""
    names = sorted(counts, key=lambda name: -counts[name])
    plain = {name: _plain(name) for name in names}
    groups = grouped((plain[name], name) for name in names).values()
    pairs = [(group[0], rare) for group in groups for rare in group[1:]]
    # Two words that are one slip apart become equal once each loses at most one letter.
    shortened = grouped(
        (short, name)
        for name, word in plain.items()
        if len(word) + 1 in _TYPO_LENGTHS
        for short in {word, *(word[:n] + word[n + 1 :] for n, c in enumerate(word) if c.isalpha())}
        if len(short) + 1 in _TYPO_LENGTHS
    )
    for group in shortened.values():
        pairs += [
            (common, rare)
            for common, rare in combinations(group[:4], 2)
            if 0 < counts[rare] <= _TYPO_SHARE * counts[common]
        ]
    return list(dict.fromkeys(pairs))


def _plain(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name).casefold()
    word = re.sub(r"[\s_\u0300-\u036f\u200b\ufeff]|(?<=\w)-(?=\w)", "", letters)
    return word.removesuffix("s") if len(word) > 3 else word


def _first_use(dataset: Dataset, splits: Sequence[Annotations], label: int) -> str | None:
    for split in splits:
        for row in np.flatnonzero(split.labels == label)[:1]:
            image = np.searchsorted(split.offsets, row, "right") - 1
            return dataset.label_files[split.files[image]]
    return None
