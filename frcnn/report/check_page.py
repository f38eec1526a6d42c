"""What `frcnn check` writes and prints."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.annotations import Annotations
from frcnn.config.model import ModelConfig
from frcnn.data.box_checks import trainable_boxes
from frcnn.data.check import Checked
from frcnn.data.class_checks import class_counts
from frcnn.data.coverage import best_anchor_iou
from frcnn.data.images import read_image
from frcnn.data.problems import Problem, counted
from frcnn.files import write_atomically
from frcnn.report.drawing import GREY, class_colour, draw_boxes
from frcnn.report.page import embed_picture, write_page
from frcnn.report.terminal import print_table, say

CHECK_FILES = ("check.json", "report.html")
_PRINTED_PROBLEMS, _PAGE_PROBLEMS = 30, 1000
_PRINTED_CLASSES = 30
_SAMPLES, _SAMPLE_SIDE = 12, 560
_MOST_CAPTIONS = 25  # more would hide the picture
_MOST_BOXES = 100_000  # an even sample of this many stands for all in the anchor figures


class Chart(NamedTuple):
    labels: list[str]
    counts: NDArray[np.int64]
    x_label: str


def write_check(
    output: Path, root: str, checked: Checked, models: Mapping[str, ModelConfig]
) -> None:
    """`models` are those whose anchors are held against the boxes, by title."""
    splits, problems = checked.splits, checked.problems
    summary = {
        "classes": splits[0].classes if splits else (),
        "splits": {s.name: {"images": len(s), "boxes": len(s.boxes)} for s in splits},
        "problems": [problem._asdict() for problem in problems],
    }
    text = json.dumps(summary, indent=1, ensure_ascii=False)
    output.mkdir(parents=True, exist_ok=True)
    write_atomically(output / CHECK_FILES[0], text.encode(errors="backslashreplace"))

    inside = os.path.abspath(os.path.expanduser(root)) + os.sep
    short = [
        Problem(p.file.removeprefix(inside), p.severity, p.message.replace(inside, ""))
        for p in problems[:_PAGE_PROBLEMS]
    ]
    classes = _class_rows(splits)
    severities = Counter(problem.severity for problem in problems)
    boxes, sizes = _sound_boxes(splits)
    write_page(
        output / CHECK_FILES[1],
        "check.html",
        title="Data check",
        root=root,
        splits=splits,
        classes=classes,
        problems=short,
        severities=severities,
        charts=_charts(splits, boxes),
        coverage=[
            _coverage(title, model, boxes, sizes) for title, model in models.items() if len(boxes)
        ],
        samples=_samples(checked),
    )
    _print(splits, classes, short, severities, output)


def _print(
    splits: Sequence[Annotations],
    classes: list[tuple[str, list[int]]],
    problems: list[Problem],
    severities: Counter,
    output: Path,
) -> None:
    if splits:
        print_table(
            "Splits", ["split", "images", "boxes"], [(s.name, len(s), len(s.boxes)) for s in splits]
        )
        more = f" (the {_PRINTED_CLASSES} largest of {len(classes):,})" * (
            len(classes) > _PRINTED_CLASSES
        )
        rows = [(name, *counts) for name, counts in classes[:_PRINTED_CLASSES]]
        print_table(f"Boxes by class{more}", ["class", *(split.name for split in splits)], rows)
        say("")
    for problem in problems[:_PRINTED_PROBLEMS]:
        say(f"{problem.severity}: {problem}")
    if (rest := severities.total() - _PRINTED_PROBLEMS) > 0:
        say(f"... and {rest:,} more, in {output / CHECK_FILES[0]}")
    errors, warnings = (counted(severities[kind], kind) for kind in ("error", "warning"))
    say(f"{errors}, {warnings}. Report: {output / CHECK_FILES[1]}")


def _class_rows(splits: Sequence[Annotations]) -> list[tuple[str, list[int]]]:
    """Each class with its count in each split, the largest first."""
    if not splits:
        return []
    counts = np.transpose([class_counts(split) for split in splits]).tolist()
    return sorted(zip(splits[0].classes, counts, strict=True), key=lambda row: -sum(row[1]))


def _sound_boxes(splits: Sequence[Annotations]) -> tuple[np.ndarray, np.ndarray]:
    parts = [(np.zeros((0, 4)), np.zeros((0, 2), np.int64)), *map(trainable_boxes, splits)]
    boxes, sizes = map(np.concatenate, zip(*parts, strict=True))
    return boxes, sizes


def _charts(splits: Sequence[Annotations], boxes: np.ndarray) -> dict[str, Chart]:
    charts = {}
    if len(boxes):
        width, height = (boxes[:, 2:] - boxes[:, :2]).T
        charts["Box sizes"] = _log_chart(
            np.sqrt(width * height), (1, 12), "square root of the area, in original pixels"
        )
        charts["Box ratios"] = _log_chart(height / width, (-4, 4), "height / width")
    objects = np.concatenate([np.zeros(0, int), *(np.diff(split.offsets) for split in splits)])
    if len(objects):
        most = objects.max()
        edges = (
            [*range(most + 2)] if most <= 12 else [0, *2 ** np.arange(int(most).bit_length() + 1)]
        )
        labels = [f"{a}" if b == a + 1 else f"{a}-{b - 1}" for a, b in pairwise(edges)]
        charts["Objects per image"] = Chart(labels, np.histogram(objects, edges)[0], "objects")
    return charts


def _log_chart(values: np.ndarray, powers: tuple[int, int], x_label: str) -> Chart:
    """Columns a factor of the root of 2 apart, between these powers of 2."""
    steps = (2 * np.log2(values).clip(*powers)).round().astype(int)
    first = min(steps.min(), steps.max() - 2) // 2 * 2
    counts = np.bincount(steps - first)
    centres = 2 ** ((first + np.arange(len(counts))) / 2)
    return Chart([f"{c:.0f}" if c >= 8 else f"{c:.2g}" for c in centres], counts, x_label)


def _coverage(
    title: str, model: ModelConfig, boxes: np.ndarray, sizes: np.ndarray
) -> dict[str, Any]:
    step = len(boxes) // _MOST_BOXES + 1
    ious = best_anchor_iou(boxes[::step], sizes[::step], model)
    labels = [f"{tenth / 10:g}" for tenth in range(11)]
    counts = np.bincount((ious * 10).round().astype(int), minlength=11)
    return {
        "title": title,
        "model": model,
        "chart": Chart(labels, counts, "IoU of each box with its best anchor"),
        "shares": {iou: (ious >= iou).mean() for iou in (0.3, 0.5, 0.7)},
    }


def _samples(checked: Checked) -> list[tuple[str, str]]:
    """Pictures spread evenly over each split, as an image source and a caption."""
    samples = []
    for split in checked.splits[:_SAMPLES]:
        readable = [i for i, file in enumerate(split.files) if file in checked.readable]
        count = min(len(readable), max(_SAMPLES // len(checked.splits), 1))
        for place in np.linspace(0, len(readable) - 1, count).astype(int):
            image = readable[place]
            caption = f"{split.name}: {os.path.basename(split.files[image])}"
            samples.append((_drawn(split, image), caption))
    return samples


def _drawn(split: Annotations, image: int) -> str:
    rows, (height, width) = split.rows(image), split.sizes[image].tolist()
    scale = _SAMPLE_SIDE / max(height, width)
    wanted = (round(height * scale), round(width * scale))
    pixels = read_image(split.files[image], (height, width), wanted)
    labels, ignored = split.labels[rows].tolist(), split.ignore[rows]
    picture = draw_boxes(
        pixels,
        split.boxes[rows] * pixels.shape[1] / width,
        [split.classes[label] for label in labels] if len(labels) <= _MOST_CAPTIONS else None,
        colours=[
            GREY if skip else class_colour(n) for n, skip in zip(labels, ignored, strict=True)
        ],
        long_side=_SAMPLE_SIDE,
    )
    return embed_picture(picture)
