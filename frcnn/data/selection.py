"""Taking some pictures of a split, and putting splits together."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from frcnn.annotations import Annotations
from frcnn.data.sources import image_ids_from

_OBJECT_FIELDS = ("boxes", "labels", "areas", "crowd", "difficult")


def subset(annotations: Annotations, image_indices: ArrayLike) -> Annotations:
    """Those pictures, in that order."""
    images = np.asarray(image_indices, np.int64)
    counts = np.diff(annotations.offsets)[images]
    offsets = np.concatenate([[0], np.cumsum(counts)])
    rows = np.repeat(annotations.offsets[images] - offsets[:-1], counts) + np.arange(offsets[-1])
    return replace(
        annotations,
        image_ids=tuple(annotations.image_ids[i] for i in images.tolist()),
        files=tuple(annotations.files[i] for i in images.tolist()),
        sizes=annotations.sizes[images],
        offsets=offsets,
        **{name: getattr(annotations, name)[rows] for name in _OBJECT_FIELDS},
    )


def without(annotations: Annotations, files: set[str]) -> Annotations:
    kept = [i for i, file in enumerate(annotations.files) if file not in files]
    return annotations if len(kept) == len(annotations) else subset(annotations, kept)


def joined(name: str, splits: Sequence[Annotations]) -> Annotations:
    """Splits with the same classes, as one. A picture that several hold is taken once."""
    if len(splits) == 1:
        return replace(splits[0], name=name)
    parts = []
    seen: set[str] = set()
    for split in splits:
        parts.append(without(split, seen))
        seen.update(split.files)
    files = tuple(file for part in parts for file in part.files)
    ids = tuple(id_ for part in parts for id_ in part.image_ids)
    arrays: dict[str, Any] = {
        field: np.concatenate([getattr(part, field) for part in parts])
        for field in ("sizes", *_OBJECT_FIELDS)
    }
    return replace(
        parts[0],
        name=name,
        image_ids=ids if len(set(ids)) == len(ids) else image_ids_from(files),
        files=files,
        offsets=np.cumsum(np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])),
        **arrays,
    )


def fingerprint(annotations: Annotations) -> str:
    """Changes with the labels and the pictures' names, but not with where the folder is."""
    names = [*annotations.classes, "", *map(os.path.basename, annotations.files)]
    digest = hashlib.sha256("\0".join(names).encode(errors="backslashreplace"))
    for field in ("offsets", "boxes", "labels", "crowd", "difficult"):
        digest.update(getattr(annotations, field).tobytes())
    return digest.hexdigest()[:16]
