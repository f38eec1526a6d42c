"""How one picture is shown to the network.

A `Sample` settles every random choice, and with them the boxes, before any pixel is read. So all
ranks know the shape of the global batch, and loader workers need neither labels nor a generator.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from frcnn.annotations import Annotations
from frcnn.config.model import InputConfig
from frcnn.config.run import AugmentConfig
from frcnn.data.images import read_image
from frcnn.ops.resize import resize

Size = tuple[int, int]  # height, width
SMALLEST_SIDE = 0.01  # thinner boxes count as having no area


@dataclass(frozen=True)
class View:
    frame: Size  # the picture, as labelled
    corner: Size  # top and left of the window that is shown
    window: Size
    size: Size  # of that window after resizing
    flip: bool = False
    contrast: float = 1.0
    brightness: float = 0.0
    reduction: int = 1  # a JPEG is decoded this many times smaller, which is quicker


@dataclass(frozen=True)
class Sample:
    image: int  # its index in the split
    file: str
    view: View
    boxes: NDArray[np.float32]  # [objects, 4] in the view's pixels
    labels: NDArray[np.int64]
    ignore: NDArray[np.bool_]
    rows: NDArray[np.int64]  # where those objects stand in the split
    seed: int  # for the anchors and RoIs that are drawn from it


def plain_view(frame: Size, config: InputConfig) -> View:
    return View(frame, (0, 0), frame, config.resized(*frame))


def random_view(
    frame: Size,
    config: InputConfig,
    augment: AugmentConfig,
    rng: np.random.Generator,
    focus: NDArray[np.float64] | None = None,
) -> View:
    """A crop holds the box `focus`, or lies within it if the box is the larger."""
    short_side = int(rng.choice(augment.short_sides or (config.short_side,)))
    scale = min(short_side / min(frame), (augment.long_side or config.long_side) / max(frame))
    scale *= rng.uniform(*augment.scale_range)
    whole = np.array(frame)
    size = np.maximum(np.rint(whole * scale), 1)
    if augment.crop:
        size = np.minimum(size, sorted(augment.crop, reverse=frame[0] > frame[1]))
    window = np.where(size < whole * scale - 1, np.rint(size / scale).clip(1, whole), whole)
    corners = [(0, 0), whole] if focus is None else [focus[[3, 2]] - window, focus[[1, 0]]]
    first, last = np.rint(np.sort(np.array(corners), 0)).clip(0, whole - window).astype(int)
    corner = rng.integers(first, last, endpoint=True)
    contrast, brightness = rng.uniform(-augment.brightness, augment.brightness, 2)
    flip = bool(rng.random() < augment.flip)
    # The window keeps to whole pixels of the reduced picture, or objects would shift under boxes.
    reduction = max(n for n in (1, 2, 4, 8) if n == 1 or (n * size <= window).all())
    corner, window = corner - corner % reduction, window - window % reduction
    geometry = ((int(pair[0]), int(pair[1])) for pair in (corner, window, size))
    return View(frame, *geometry, flip, 1 + contrast, 128 * brightness, reduction)  # type: ignore[call-arg,arg-type]


def make_sample(
    annotations: Annotations,
    image: int,
    view: View,
    seed: int,
    min_visible: float = 0.0,
    ignore_cut: float = 0.0,
) -> Sample:
    """Move an image's boxes into the view, clip them, and leave out those left with no area."""
    rows = annotations.rows(image)
    limit = np.tile(view.size[::-1], 2)
    moved = annotations.boxes[rows] - np.tile(view.corner[::-1], 2)
    moved = moved * limit / np.tile(view.window[::-1], 2)
    boxes = moved.clip(0, limit)
    if view.flip:
        boxes[:, ::2] = view.size[1] - boxes[:, [2, 0]]
    sides, whole_sides = (part[:, 2:] - part[:, :2] for part in (boxes, moved))
    ignore = annotations.crowd[rows] | annotations.difficult[rows]
    kept = sides.min(1) >= SMALLEST_SIDE
    if view.window != view.frame:
        kept &= ignore | (sides.prod(1) >= min_visible * whole_sides.prod(1))
        # Against the most that could show, or an object larger than the window is never learnt.
        on_picture = annotations.boxes[rows].clip(0, np.tile(view.frame[::-1], 2))
        most = np.minimum(on_picture[:, 2:] - on_picture[:, :2], view.window[::-1])
        ignore = ignore | (
            sides.prod(1) < ignore_cut * (most * limit[:2] / view.window[::-1]).prod(1)
        )
    return Sample(
        image,
        annotations.files[image],
        view,
        boxes[kept].astype(np.float32),
        annotations.labels[rows][kept],
        ignore[kept],
        rows.start + np.flatnonzero(kept),
        seed,
    )


def render(file: str, view: View) -> Tensor:
    """The view's pixels, uint8 [H, W, 3]."""
    frame, reduction = np.array(view.frame), view.reduction
    at_least = tuple(frame // reduction) if reduction > 1 else None
    picture = torch.from_numpy(read_image(file, view.frame, at_least))
    was_reduced = np.array_equal(picture.shape[:2], np.ceil(frame / reduction))
    shrink = 1 / reduction if was_reduced else picture.shape[:2] / frame
    top, left = np.floor(shrink * np.array(view.corner)).astype(int)
    bottom, right = np.ceil(shrink * np.add(view.corner, view.window)).astype(int)
    picture = resize(picture[top:bottom, left:right], view.size)
    if view.flip:
        picture = picture.flip(1)
    if view.contrast != 1 or view.brightness:
        offset = 128 * (1 - view.contrast) + view.brightness + 0.5
        picture = picture.float().mul_(view.contrast).add_(offset).clamp_(0, 255).to(torch.uint8)
    return picture
