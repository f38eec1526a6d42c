"""Telling whether a model was trained on some pictures, even after their labels were corrected."""

import hashlib
import os
from collections.abc import Iterable, Sequence

MARKS = 32


def picture_marks(files: Sequence[str]) -> tuple[str, ...]:
    """For a few pictures, a short hash of the name and one of the content."""
    return tuple(f"{_name_hash(f)}:{_file_hash(f)}" for f in files[:: -(-len(files) // MARKS)])


def shows_marks(files: Iterable[str], marks: Sequence[str]) -> bool:
    names = {mark.partition(":")[0] for mark in marks}
    candidates = (file for file in files if _name_hash(file) in names and os.path.isfile(file))
    return any(f"{_name_hash(file)}:{_file_hash(file)}" in marks for file in candidates)


def _name_hash(file: str) -> str:
    return hashlib.sha256(os.fsencode(os.path.basename(file))).hexdigest()[:8]


def _file_hash(file: str) -> str:
    with open(file, "rb") as picture:
        return hashlib.file_digest(picture, "sha256").hexdigest()[:8]
