import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from frcnn.data import images
from frcnn.data.images import image_size, inspect_image, read_image
from frcnn.errors import UserError
from tests.data.folders import picture_bytes

RAMP = np.tile(np.arange(256, dtype=np.uint8), (4, 1))
RGB = np.array(Image.open(io.BytesIO(picture_bytes(0))))


def saved_with_orientation(path, orientation, pixels=RGB):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    return path


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGB", "RGBA", "CMYK"])
def test_every_mode_gives_the_same_picture(tmp_path, mode):
    picture = Image.fromarray(RAMP).convert(mode)
    picture.save(tmp_path / "a.jpg", "TIFF" if mode == "CMYK" else "PNG")
    for source in (tmp_path / "a.jpg", picture):
        pixels = read_image(source)
        assert pixels.flags.writeable and pixels.flags.c_contiguous
        np.testing.assert_array_equal(pixels, np.dstack([RAMP] * 3), strict=True)


@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
def test_a_16_bit_ramp_stays_a_ramp(tmp_path, form):
    Image.fromarray(RAMP * np.uint16(257)).save(tmp_path / "a", form)
    np.testing.assert_array_equal(read_image(tmp_path / "a")[..., 0], RAMP)


@pytest.mark.parametrize(
    "array",
    [
        RAMP,
        RAMP[..., None],
        np.dstack([RAMP] * 4),
        RAMP / 255,
        RAMP * np.uint16(257),
        RAMP.astype(int),
    ],
)
def test_arrays(array):
    pixels = read_image(array)
    np.testing.assert_array_equal(pixels, np.dstack([RAMP] * 3), strict=True)
    assert not np.shares_memory(pixels, array)


@pytest.mark.parametrize("source", [np.zeros((3, 8, 8)), np.zeros(5), np.zeros((0, 4, 3)), 7])
def test_what_is_no_picture_is_refused(source):
    with pytest.raises(UserError, match="picture"):
        read_image(source)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_pictures_are_upright_as_viewers_show_them(tmp_path, orientation, suffix):
    path = saved_with_orientation(tmp_path / f"a.{suffix}", orientation)
    with Image.open(path) as picture:
        expected = np.array(ImageOps.exif_transpose(picture))
        np.testing.assert_array_equal(read_image(picture), expected)
    np.testing.assert_array_equal(read_image(path), expected)
    assert image_size(path) == expected.shape[:2]


def test_a_tiff_is_turned_once(tmp_path):
    path = saved_with_orientation(tmp_path / "a.tif", 6)
    np.testing.assert_array_equal(read_image(path), np.rot90(RGB, -1))
    assert image_size(path) == (60, 40)


def test_the_declared_size_tells_which_way_the_boxes_were_drawn(tmp_path):
    path = saved_with_orientation(tmp_path / "a.png", 6)
    np.testing.assert_array_equal(read_image(path, (40, 60)), RGB)
    np.testing.assert_array_equal(read_image(path, (60, 40)), np.rot90(RGB, -1))


def test_a_large_jpeg_is_decoded_small_but_large_enough(tmp_path):
    path = saved_with_orientation(tmp_path / "a.jpg", 6, np.zeros((400, 800, 3), np.uint8))
    assert read_image(path, at_least=(200, 100)).shape == (200, 100, 3)
    assert read_image(path, at_least=(201, 10)).shape == (400, 200, 3)
    assert read_image(path, (400, 800), at_least=(100, 200)).shape == (100, 200, 3)


@pytest.mark.parametrize("thorough", [False, True])
@pytest.mark.parametrize("form", ["JPEG", "PNG", "BMP", "WEBP"])
def test_half_a_picture_is_found(tmp_path, form, thorough):
    path, whole = tmp_path / "a.jpg", picture_bytes(0, (200, 200), form)
    path.write_bytes(whole + b"a camera's notes")
    assert inspect_image(str(path), thorough=thorough).upright == (200, 200)
    path.write_bytes(whole[: len(whole) // 2])
    for reader in (read_image, lambda file: inspect_image(file, thorough=thorough)):
        with pytest.raises(UserError, match="a.jpg"):
            reader(str(path))


def test_the_pixel_limit_admits_aerial_pictures(tmp_path):
    path = tmp_path / "a.ppm"
    path.write_bytes(b"P6 12000 10000 255 ")
    assert image_size(path) == (10_000, 12_000)
    path.write_bytes(b"P6 %d 3 255 " % images.MAX_PIXELS)
    with pytest.raises(UserError, match="megapixels"):
        read_image(path)


def test_postscript_is_never_run(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "EPS")
    with pytest.raises(UserError, match="not a picture in a known format"):
        read_image(tmp_path / "a.jpg")
