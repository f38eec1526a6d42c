import numpy as np
import pytest
import torch
from PIL import Image

from frcnn.ops.resize import rescale_boxes, resize, stack_on_canvas


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("size", [(60, 90), (13, 20), (100, 151), (60, 31), (1, 1)])
@pytest.mark.parametrize("window", [np.s_[:], np.s_[5:40, 7:80]])
def test_resizing_equals_pillow(size, window):
    picture = noise(60, 90)[window]
    expected = np.array(Image.fromarray(picture).resize(size[::-1], Image.Resampling.BILINEAR))
    found = resize(torch.from_numpy(picture), size)
    torch.testing.assert_close(found, torch.from_numpy(expected), rtol=0, atol=1)


def test_pictures_sit_at_the_top_left_of_a_black_canvas():
    pictures = [torch.from_numpy(noise(*size)) for size in [(3, 8), (6, 2)]]
    pixels, sizes = stack_on_canvas(pictures, (6, 8))
    assert sizes.tolist() == [[3, 8], [6, 2]]
    assert pixels.is_contiguous(memory_format=torch.channels_last)
    for slot, picture, (height, width) in zip(pixels, pictures, sizes, strict=True):
        assert torch.equal(slot[:, :height, :width], picture.permute(2, 0, 1))
        assert slot.sum() == picture.sum()


def test_boxes_scale_along_each_axis_with_their_own_picture():
    boxes = torch.tensor([[[10.0, 20, 30, 40]]] * 2)
    old, new = torch.tensor([[[100, 50], [40, 30]], [[50, 100], [40, 30]]])
    assert rescale_boxes(boxes, old, new).tolist() == [[[20, 10, 60, 20]], [[10, 20, 30, 40]]]
