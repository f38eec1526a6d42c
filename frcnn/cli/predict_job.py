"""Predicting many files into a folder. Threads decode and draw while the model runs."""

import json
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from frcnn.background import map_ahead
from frcnn.cli.picture_source import DATASET, DRAWN, PREDICTIONS, Source
from frcnn.data.images import read_image
from frcnn.data.writers import LabelFormat, label_writer
from frcnn.errors import UserError
from frcnn.files import replacing
from frcnn.predictor import Prediction
from frcnn.report.drawing import draw_boxes
from frcnn.report.terminal import Bar, progress

log = logging.getLogger(__name__)
Pixels = NDArray[np.uint8]
Stream = Callable[[Iterable[Pixels]], Iterator[Prediction]]


class Tally(NamedTuple):
    detections: int
    failures: int  # files that could not be read


class _Done(NamedTuple):
    source: Source
    pixels: Pixels
    found: Prediction


def predict_into(
    output: Path,
    sources: Sequence[Source],
    stream: Stream,
    classes: Sequence[str],
    draw: bool,
    labels: LabelFormat | None,
) -> Tally:
    """Only a few pictures are in memory at a time, and no result is kept once it is written."""
    stream([])  # refuses bad options before anything is written
    output.mkdir(parents=True, exist_ok=True)
    pictures = detections = 0
    with ExitStack() as stack:
        bar = stack.enter_context(progress("predict", len(sources)))
        append = stack.enter_context(_json_list(output / PREDICTIONS))
        writer = None
        if labels:
            writer = stack.enter_context(label_writer(labels, output / DATASET, classes))
        results = _predicted(sources, stream, bar)
        if draw:
            names = {source.name for source in sources}
            drawing = map_ahead(partial(_draw, output / DRAWN, names), results)
            results = stack.enter_context(closing(drawing))
        for source, _, found in results:
            append(found.to_dict())
            if writer:
                writer.add(*source, (found.height, found.width), found.boxes, found.labels)
            pictures, detections = pictures + 1, detections + len(found)
    return Tally(detections, len(sources) - pictures)


def _predicted(sources: Sequence[Source], stream: Stream, bar: Bar) -> Iterator[_Done]:
    waiting: deque[tuple[Source, Pixels]] = deque()

    def readable() -> Iterator[Pixels]:
        for source, pixels in zip(sources, map_ahead(_read, sources), strict=True):
            bar.advance()
            if isinstance(pixels, str):
                log.error("%s", pixels)
            else:
                waiting.append((source, pixels))
                yield pixels

    for found in stream(readable()):
        source, pixels = waiting.popleft()
        yield _Done(source, pixels, replace(found, file=source.file))


def _read(source: Source) -> Pixels | str:
    """The picture, or what is wrong with it."""
    try:
        return read_image(source.file)
    except UserError as error:
        return str(error)


def _draw(folder: Path, names: set[str], done: _Done) -> _Done:
    name, found = done.source.name, done.found
    # JPEG stands in for the rarer formats, but cannot hold a side this long.
    suffix = ".jpg" if max(found.height, found.width) < 65500 else ".png"
    if not name.lower().endswith((".jpg", ".jpeg", ".png")):
        while name in names:
            name += suffix
    picture = draw_boxes(done.pixels, found.boxes, found.captions, labels=found.labels)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with replacing(folder / name) as scratch:
        if name.lower().endswith(".png"):
            picture.save(scratch, "PNG", compress_level=1)
        else:
            picture.save(scratch, "JPEG", quality=90)
    return done


@contextmanager
def _json_list(path: Path) -> Iterator[Callable[[object], None]]:
    """Write a list item by item, one a line. Ctrl-C keeps what there is, under another name."""
    with replacing(path) as scratch, scratch.open("w") as file:
        separator = "\n"

        def append(item: object) -> None:
            nonlocal separator
            file.write(separator + json.dumps(item))
            separator = ",\n"

        file.write("[")
        try:
            yield append
        except KeyboardInterrupt:
            scratch.replace(path.with_suffix(".interrupted.json"))
            raise
        finally:
            file.write("\n]\n")
