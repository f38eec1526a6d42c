"""Pictures that are in more than one split, and so make scores too high."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from frcnn.annotations import Annotations
from frcnn.data.problems import Problem, warning

_LIKENESS = 0.04  # copies' thumbnails differ by less than this share of their contrast
_PAIRS_AT_ONCE = 2**24


def repeated_pictures(
    splits: Sequence[Annotations], thumbnails: Mapping[str, NDArray[np.uint8]]
) -> Iterator[Problem]:
    """The same file or the same bytes; given thumbnails, resized and re-saved copies too."""
    for first, second in combinations(splits, 2):
        if {first.name, second.name} in ({"trainval", "train"}, {"trainval", "val"}):
            continue
        shared = set(first.files) & set(second.files)
        for file in sorted(shared):
            yield warning(file, f"is in both {first.name} and {second.name}.")
        others = [file for file in second.files if file not in shared]
        same = dict(_same_bytes(first.files, others))
        for file, original in (dict(_alike(first.files, others, thumbnails)) | same).items():
            verb = "is" if file in same else "looks like"
            message = f"in {second.name} {verb} the same picture as {original} in {first.name}."
            yield warning(file, message)


def _same_bytes(originals: Sequence[str], files: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Only files whose length occurs on both sides are read."""
    old, new = _lengths(originals), _lengths(files)
    both = set(old.values()) & set(new.values())
    known = {_digest(file): file for file, length in old.items() if length in both}
    for file, length in new.items():
        if length in both and (digest := _digest(file)) and digest in known:
            yield file, known[digest]


def _lengths(files: Sequence[str]) -> dict[str, int]:
    lengths = {}
    for file in files:
        with suppress(OSError, ValueError):  # reported as unreadable
            lengths[file] = os.path.getsize(file)
    return {file: length for file, length in lengths.items() if length}


def _digest(file: str) -> bytes | None:
    with suppress(OSError), open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
    return None


def _alike(
    originals: Sequence[str], files: Sequence[str], thumbnails: Mapping[str, NDArray[np.uint8]]
) -> Iterator[tuple[str, str]]:
    originals, files = ([f for f in group if f in thumbnails] for group in (originals, files))
    if not originals or not files:
        return
    old, new = (
        np.array([thumbnails[f].ravel() for f in g], np.float32) for g in (originals, files)
    )
    old_mean, new_mean = old.mean(1, keepdims=True), new.mean(1, keepdims=True)
    old -= old_mean
    new -= new_mean
    half_norms = np.einsum("ij,ij->i", old, old) / 2
    step = max(_PAIRS_AT_ONCE // len(old), 1)
    nearest = np.concatenate(
        [(new[n : n + step] @ old.T - half_norms).argmax(1) for n in range(0, len(new), step)]
    )
    gap = np.linalg.norm(new + new_mean - old[nearest] - old_mean[nearest], axis=1)
    for place in np.flatnonzero(gap < _LIKENESS * np.linalg.norm(new, axis=1)):
        yield files[place], originals[nearest[place]]
