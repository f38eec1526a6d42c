import numpy as np
import pytest
import torch
from PIL import Image

from frcnn.config.model import InputConfig
from frcnn.export.preprocess import Preprocess
from frcnn.ops.resize import resize, stack_on_canvas

SIZES = [(1, 1), (2, 700), (64, 96), (128, 193), (32, 48), (1000, 1500)]
SIZES += np.random.default_rng(0).integers(3, 400, (30, 2)).tolist()


def noise(height, width):
    return np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("multiple", [1, 16])
def test_the_graph_prepares_the_very_pixels_that_predict_does(multiple):
    config = InputConfig(short_side=64, long_side=112, canvas_multiple=multiple)
    for height, width in SIZES:
        image, size = torch.from_numpy(noise(height, width)), config.resized(height, width)
        expected = stack_on_canvas([resize(image, size)], config.canvas(*size)).pixels[0]
        canvas, resized, original = Preprocess(config)(image)
        assert (resized.tolist(), original.tolist()) == ([*size], [height, width])
        assert torch.equal(canvas.flatten(2, 3).flatten(0, 1).permute(2, 0, 1), expected)


def test_resizing_is_pillows_to_within_rounding():
    for height, width in SIZES:
        image = noise(height, width)
        expected = Image.fromarray(image).resize((90, 70), Image.Resampling.BILINEAR)
        ours = resize(torch.from_numpy(image), (70, 90)).numpy()
        assert np.abs(ours - np.asarray(expected, int)).max() <= 2
