"""The pictures that `source` names: a file, a folder or a pattern."""

import glob
import logging
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from frcnn.data.images import PICTURE_SUFFIXES
from frcnn.data.problems import counted, listed
from frcnn.data.tree import walk, with_suffix
from frcnn.errors import UserError

log = logging.getLogger(__name__)
PREDICTIONS, DRAWN, DATASET = "predictions.json", "drawn", "dataset"


class Source(NamedTuple):
    file: str
    name: str  # its path within the source, which tells it from namesakes in other folders


def find_pictures(source: str) -> list[Source]:
    """Sorted by path. A name that exists is never taken for a pattern."""
    if os.path.isfile(source):
        return [Source(source, os.path.basename(source))]
    if os.path.isdir(source):
        files, base = walk(source), source
    else:
        files = sorted({f for f in glob.iglob(source, recursive=True) if not os.path.isdir(f)})
        if not files:
            raise UserError(f"source={source} is not a file or a folder, and matches no file.")
        base = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])

    pictures = with_suffix(files, *PICTURE_SUFFIXES)
    if others := Counter(Path(file).suffix or "no suffix" for file in {*files} - {*pictures}):
        kinds = listed([suffix for suffix, _ in others.most_common()])
        log.info("Passing over %s (%s).", counted(others.total(), "other file"), kinds)
    named = (Source(file, Path(os.path.relpath(file, base)).as_posix()) for file in pictures)
    found = [picture for picture in named if not _is_earlier_output(base, picture.name)]
    if earlier := len(pictures) - len(found):
        where = f"{DRAWN}/ or {DATASET}/ beside a {PREDICTIONS}"
        log.info("Passing over %s in %s, as earlier output.", counted(earlier, "picture"), where)
    if not found:
        raise UserError(f"source={source} has no pictures ({' '.join(PICTURE_SUFFIXES)}).")
    return found


def _is_earlier_output(base: str, name: str) -> bool:
    """With source=., the drawings under runs/ would be predicted again."""
    folders = name.split("/")[:-1]
    return any(
        folder in (DRAWN, DATASET) and Path(base, *folders[:depth], PREDICTIONS).exists()
        for depth, folder in enumerate(folders)
    )
