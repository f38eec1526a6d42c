"""Opening every picture, and holding its size against the one that the labels declare."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from frcnn.annotations import Annotations
from frcnn.data.images import Inspection, Size, inspect_image
from frcnn.data.problems import BadFile, Problem, error, warning

Inspections = Mapping[str, Inspection | Problem]
Progress = Callable[[int], None]
_CHUNK = 64
_SLACK = 1.02  # sizes this close count as alike


def inspect_all(
    files: Iterable[str], *, thorough: bool, advance: Progress | None = None
) -> Inspections:
    unique = list(dict.fromkeys(files))
    chunks = [unique[start : start + _CHUNK] for start in range(0, len(unique), _CHUNK)]
    found: dict[str, Inspection | Problem] = {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        for chunk in pool.map(partial(_inspect, thorough=thorough), chunks):
            found |= chunk
            if advance:
                advance(len(chunk))
    return found


def _inspect(files: list[str], thorough: bool) -> dict[str, Inspection | Problem]:
    found: dict[str, Inspection | Problem] = {}
    for file in files:
        try:
            found[file] = inspect_image(file, thorough=thorough)
        except BadFile as bad:
            found[file] = bad.problem
    return found


def with_true_sizes(
    split: Annotations, inspections: Inspections, label_files: Mapping[str, str]
) -> tuple[Annotations, list[Problem]]:
    """A declared size stays if it is the picture's, upright or as stored. Others are replaced."""
    sizes, problems = split.sizes.copy(), []
    for image, (file, (height, width)) in enumerate(zip(split.files, sizes.tolist(), strict=True)):
        seen = inspections[file]
        if isinstance(seen, Problem) or (height, width) in (seen.upright, seen.stored):
            continue
        sizes[image] = seen.upright
        if height:
            claim = (
                f"declares the size {width}x{height}, but {os.path.basename(file)} is "
                f"{seen.upright[1]}x{seen.upright[0]}"
            )
            if _drawn_on_another(split.boxes[split.rows(image)], (height, width), seen.upright):
                remedy = "The picture was resized or turned after labelling, or the size is wrong"
                problems.append(error(label_files[file], f"{claim}. {remedy}; make them agree."))
            else:
                problems.append(warning(label_files[file], f"{claim}, which is used instead."))
    return replace(split, sizes=sizes), problems


def _drawn_on_another(boxes: np.ndarray, declared: Size, actual: Size) -> bool:
    """Whether the boxes may well be in the declared frame, and so miss their objects."""
    if not len(boxes):
        return False
    reach = boxes[:, :1:-1].max(0)  # bottom, right
    if (reach > np.multiply(declared, _SLACK)).any():
        return False
    scales = np.divide(actual, declared)
    if np.abs(scales - 1).max() < _SLACK - 1:
        return False
    same_shape = scales.max() / scales.min() < _SLACK
    overflows = (reach > np.multiply(actual, _SLACK)).any()
    return bool(same_shape or overflows or declared == actual[::-1])
