"""Boxes and captions drawn on a picture."""

import colorsys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
GREEN, RED, AMBER, BLUE, GREY = (
    (34, 197, 94),
    (244, 63, 94),
    (251, 191, 36),
    (56, 189, 248),
    (163, 163, 163),
)
_SMALLEST_LETTERS = 11
_FIRST_EAST_ASIAN = "\u2e80"
_EAST_ASIAN_FONTS = ("NotoSansCJK-Regular.ttc", "msyh.ttc", "Arial Unicode.ttf")


def class_colour(label: int) -> Colour:
    """A bright colour. Steps of the golden ratio keep neighbouring classes far apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.55 + label * 0.618034) % 1, 0.7, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(
    image: NDArray[np.uint8] | Image.Image,
    boxes: ArrayLike,
    captions: Sequence[str] | None = None,
    *,
    labels: ArrayLike | None = None,
    colours: Sequence[Colour] | None = None,
    long_side: int | None = None,
) -> Image.Image:
    """A copy of an RGB picture with xyxy `boxes` on it, the first box on top.

    Boxes take their `colours`, or else those of their class `labels`. `long_side` resizes the
    picture before drawing. Lines and letters grow with the picture and its boxes.
    """
    picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image.convert("RGB")
    corners = np.asarray(boxes, dtype=np.float64).reshape(-1, 4)
    if long_side is not None:
        scale = long_side / max(picture.size)
        width, height = (max(1, round(side * scale)) for side in picture.size)
        picture, corners = picture.resize((width, height), reducing_gap=2), corners * scale
    if colours is None:
        indices = np.zeros(len(corners)) if labels is None else np.asarray(labels)
        colours = [class_colour(int(label)) for label in indices]

    canvas = ImageDraw.Draw(picture)
    corners = np.sort(corners.reshape(-1, 2, 2), axis=1).clip(0, np.subtract(picture.size, 1))
    order = np.flatnonzero(np.isfinite(corners).all(axis=(1, 2)))[::-1]
    size = _letter_size(picture, corners[order])
    for index in order:
        outline = corners[index].ravel().tolist()
        canvas.rectangle(outline, outline=colours[index], width=round(size / 6))
    for index in order:
        if captions is not None and captions[index]:
            _draw_caption(picture, captions[index], corners[index, 0], colours[index], size)
    return picture


def _letter_size(picture: Image.Image, corners: NDArray[np.float64]) -> int:
    """Letters sized for a large picture alone would bury its small objects."""
    sides = np.ptp(corners, axis=1)
    typical = np.median(sides.mean(axis=1)) if len(sides) else 0
    return max(_SMALLEST_LETTERS, round(min(sum(picture.size) / 90, typical / 4)))


def _draw_caption(
    picture: Image.Image, text: str, corner: NDArray[np.float64], colour: Colour, size: int
) -> None:
    """A tag above the box's corner, moved as far as it takes to stay in the picture."""
    text = " ".join(text.split())
    font = _font(size, east_asian=max(text, default="") >= _FIRST_EAST_ASIAN)
    width, height = font.getlength(text) + size / 2, size * 1.3
    left = max(0, min(corner[0], picture.width - width))
    top = max(0, corner[1] - height)
    canvas = ImageDraw.Draw(picture)
    canvas.rectangle((left, top, left + width, top + height), fill=colour)
    ink = "black" if np.dot(colour, (0.3, 0.59, 0.11)) > 110 else "white"
    canvas.text((left + size / 4, top + height / 2), text, fill=ink, font=font, anchor="lm")


@cache
def _font(size: int, east_asian: bool) -> ImageFont.FreeTypeFont:
    """Matplotlib's copy of DejaVu Sans, since Pillow's own font has little beyond ASCII."""
    for name in _EAST_ASIAN_FONTS if east_asian else ():
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    package = find_spec("matplotlib")  # importing it would take a quarter of a second
    assert package and package.origin
    fonts = Path(package.origin).with_name("mpl-data") / "fonts" / "ttf"
    return ImageFont.truetype(fonts / "DejaVuSans.ttf", size)
