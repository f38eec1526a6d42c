"""Pictures of any mode and orientation, as upright 8-bit RGB."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from frcnn.data.limits import MAX_PIXELS
from frcnn.data.problems import BadFile
from frcnn.errors import UserError

Size = tuple[int, int]  # height, width

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Not all that Pillow knows: it hands EPS to Ghostscript, which runs the file as a program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_THUMBNAIL = (16, 16)
_SIDEWAYS = (5, 6, 7, 8)
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, LookupError, struct.error)
_TOO_LARGE = f"is over the limit of {MAX_PIXELS // 10**6} megapixels; cut it into tiles."

# Pillow's own limit, 89 megapixels, is below what aerial cameras make.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def read_image(
    source: str | Path | Image.Image | np.ndarray,
    size: Size | None = None,
    at_least: Size | None = None,
) -> NDArray[np.uint8]:
    """A new [H, W, 3] array, upright as viewers show it.

    `size` is the frame that the labels declare. Where that is the stored frame of a sideways
    picture, the boxes were drawn without the rotation, so it is not applied.
    With `at_least`, a large JPEG file may come back 2, 4 or 8 times smaller, but no smaller
    than that.
    """
    if isinstance(source, np.ndarray):
        return _array_to_rgb(source)
    if isinstance(source, Image.Image):
        with _named_failures(getattr(source, "filename", "") or "The picture"):
            return _decode(source, size, None)  # a draft would change the caller's picture
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"A picture is a path, a PIL image or an array, not {type(source)}.")
    with _opened(source) as image:
        return _decode(image, size, at_least)


def image_size(path: str | Path) -> Size:
    """The upright height and width, from the header alone."""
    with _opened(path) as image:
        return _frames(image)[0]


class Inspection(NamedTuple):
    upright: Size
    stored: Size
    thumbnail: NDArray[np.uint8] | None = None  # [16, 16] grey


def inspect_image(path: str, *, thorough: bool) -> Inspection:
    """Raises BadFile unless the picture is whole.

    Unless `thorough`, a JPEG's end marker and a PNG's checksums stand in for decoding, and there
    is no thumbnail.
    """
    with _opened(path) as image:
        upright, stored = _frames(image)
        if thorough:
            return Inspection(upright, stored, _thumbnail(image))
        if image.format == "PNG":
            image.verify()
        elif not (isinstance(image, JpegImageFile) and _has_end_marker(path)):
            image.draft(None, (1, 1))
            image.load()
        return Inspection(upright, stored)


def _thumbnail(image: Image.Image) -> NDArray[np.uint8]:
    image.draft(None, (64, 64))
    if image.mode in ("RGB", "L"):  # shrinking first spares copies of a huge picture
        image = image.resize(_THUMBNAIL, reducing_gap=4)
    upright = Image.fromarray(_decode(image, None, None))
    return np.asarray(upright.resize(_THUMBNAIL, reducing_gap=4).convert("L"))


def _has_end_marker(path: str) -> bool:
    with open(path, "rb", buffering=0) as file:
        file.seek(-2, os.SEEK_END)
        return file.read() == b"\xff\xd9"


@contextmanager
def _named_failures(name: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise BadFile(name, "the picture is missing.") from error
    except UnidentifiedImageError as error:
        raise BadFile(name, "is not a picture in a known format; replace it.") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BadFile(name, _TOO_LARGE) from error
    except _DECODING_ERRORS as error:
        raise BadFile(name, f"the picture cannot be read ({error}); replace it.") from error


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    with _named_failures(path), Image.open(path, formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise BadFile(path, _TOO_LARGE)
        yield image


def _orientation(image: Image.Image) -> int:
    """Not `getexif`, which decodes a whole PNG. Pillow turns a TIFF upright by itself."""
    if data := image.info.get("exif"):
        with suppress(*_DECODING_ERRORS, TypeError):  # viewers ignore damaged EXIF too
            exif = Image.Exif()
            exif.load(data)
            return int(exif.get(ExifTags.Base.Orientation, 1))
    return 1


def _frames(image: Image.Image) -> tuple[Size, Size]:
    stored = (image.height, image.width)
    return (image.size if _orientation(image) in _SIDEWAYS else stored), stored


def _decode(image: Image.Image, size: Size | None, at_least: Size | None) -> NDArray[np.uint8]:
    orientation = _orientation(image)
    if size is not None and orientation in _SIDEWAYS and image.height != image.width:
        orientation = 1 if tuple(size) == (image.height, image.width) else orientation
    if at_least is not None:
        height, width = (max(int(side), 1) for side in at_least)
        image.draft(None, (height, width) if orientation in _SIDEWAYS else (width, height))
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white
        return _array_to_rgb(np.asarray(image))
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _array_to_rgb(array: np.ndarray) -> NDArray[np.uint8]:
    pixels = array[..., None] if array.ndim == 2 else array
    if (
        pixels.ndim != 3
        or pixels.shape[2] > 4
        or not pixels.size
        or pixels.dtype.kind not in "buif"
    ):
        raise UserError(
            "A picture array holds numbers, shaped [height, width] or [height, width, 1 to 4]; "
            f"this one is {array.dtype} {list(array.shape)}."
        )
    colours = _to_uint8(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1])
    return np.array(np.broadcast_to(colours, (*pixels.shape[:2], 3)), order="C")


def _to_uint8(values: np.ndarray) -> NDArray[np.uint8]:
    """Floats and wide integers state no range, so it is the least of 1, 255 and 65535 that fits."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "u" and values.itemsize == 2:
        return (values >> 8).astype(np.uint8)
    scaled = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    peak = scaled.max()
    scaled *= 255 if peak <= 1 and values.dtype.kind in "bf" else 1 if peak < 256 else 1 / 257
    return scaled.round().clip(0, 255).astype(np.uint8)
