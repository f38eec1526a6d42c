"""The pictures of the report: those with most errors, and detections that no label explains."""

from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from frcnn.annotations import Annotations
from frcnn.data.images import read_image
from frcnn.errors import UserError
from frcnn.metrics.mistakes import KINDS, NOTHING, Mistakes
from frcnn.metrics.overlaps import Flags
from frcnn.metrics.precision import TRUE
from frcnn.report.drawing import AMBER, GREEN, RED, draw_boxes
from frcnn.report.page import embed_picture

_WORST, _UNEXPLAINED = 6, 12
_PICTURE_SIDE, _CROP_SIDE = 480, 200
_MOST_CAPTIONS = 12  # more would hide the picture


def worst_pictures(mistakes: Mistakes, shown: Flags) -> list[dict[str, Any]]:
    matching = mistakes.matching
    annotations, results = matching.annotations, matching.results
    true, false = shown & (matching.outcomes[0, 0] == TRUE), shown & (mistakes.kind != NOTHING)
    missed = matching.counted[0] & ~matching.found(shown)
    owners = np.concatenate([results.image_index[false], annotations.image_index[missed]])
    errors = np.bincount(owners)
    gallery = []
    for image in np.argsort(-errors, kind="stable")[: min(_WORST, np.count_nonzero(errors))]:
        wrong, right = (np.flatnonzero(of & (results.image_index == image)) for of in (false, true))
        lost = np.flatnonzero(missed & (annotations.image_index == image))
        boxes = np.concatenate(
            [results.boxes[wrong], annotations.boxes[lost], results.boxes[right]]
        )
        colours = [RED] * len(wrong) + [AMBER] * len(lost) + [GREEN] * len(right)
        labels = [*results.labels[wrong], *annotations.labels[lost]]
        captions = [annotations.classes[label] for label in labels[:_MOST_CAPTIONS]]
        captions += [""] * (len(boxes) - len(captions))
        picture, scale = _picture(annotations, image, _PICTURE_SIDE)
        drawn = draw_boxes(
            picture, boxes * scale, captions, colours=colours, long_side=_PICTURE_SIDE
        )
        kinds = [KINDS[kind] for kind in np.unique(mistakes.kind[wrong])]
        counts = {"false": len(wrong), "missed": len(lost), "kinds": kinds}
        gallery.append({"source": embed_picture(drawn), "file": _name(annotations, image)} | counts)
    return gallery


def unexplained_detections(mistakes: Mistakes, shown: Flags) -> list[dict[str, Any]]:
    annotations, results = mistakes.matching.annotations, mistakes.matching.results
    gallery = []
    for row in mistakes.unexplained(shown)[:_UNEXPLAINED]:
        image = results.image_index[row]
        picture, scale = _picture(annotations, image, 10 * _CROP_SIDE)
        box = (results.boxes[row] * scale).clip(0, picture.size * 2)
        side = min(max(1.6 * (box[2:] - box[:2]).max(), 48), max(picture.size))
        spare = np.subtract(picture.size, side)
        corner = ((box[:2] + box[2:] - side) / 2).clip(
            np.minimum(0, spare / 2), np.maximum(spare, spare / 2)
        )
        crop = picture.crop(np.append(corner, corner + side).tolist())
        drawn = draw_boxes(crop, box - np.tile(corner, 2), colours=[RED], long_side=_CROP_SIDE)
        found = {"name": annotations.classes[results.labels[row]], "score": results.scores[row]}
        gallery.append({"source": embed_picture(drawn), "file": _name(annotations, image)} | found)
    return gallery


def _name(annotations: Annotations, image: int) -> str:
    return Path(annotations.files[image]).name


def _picture(annotations: Annotations, image: int, least: int) -> tuple[Image.Image, float]:
    """The picture, or a blank one if it is absent, and its pixels for each unit of the boxes."""
    height, width = annotations.sizes[image].tolist()
    try:
        enough = (least, least) if width else None
        picture = Image.fromarray(read_image(annotations.files[image], (height, width), enough))
    except UserError:
        if not (height and width):  # the labels give no size
            height = width = 1.1 * annotations.boxes.max(initial=1)
        scale = _PICTURE_SIDE / max(height, width)
        picture = Image.new("RGB", (ceil(width * scale), ceil(height * scale)), "#3a4050")
    return picture, picture.width / width if width else 1
