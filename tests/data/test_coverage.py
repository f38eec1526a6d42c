import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from frcnn.config.model import ModelConfig
from frcnn.config.section import updated
from frcnn.data.coverage import best_anchor_iou
from frcnn.ops.anchors import cell_anchors, grid_anchors, inside_image


@pytest.mark.parametrize("margin", [None, 0, 10])
@pytest.mark.parametrize("size", [(90, 200), (300, 170)])
def test_equals_the_best_of_all_anchors(size, margin):
    config = updated(ModelConfig(), {"input.short_side": 150, "rpn.border_margin": margin})
    corners = np.sort(np.random.default_rng(0).uniform(0, size[::-1], (200, 2, 2)), axis=1)
    boxes, resized = corners.reshape(-1, 4), config.input.resized(*size)
    anchors = torch.cat(
        [
            grid_anchors(
                cell_anchors(sizes, config.anchors.ratios),
                (400 // step, 400 // step),
                (step, step),
                0.5,
            )
            for sizes, step in zip(config.anchors.sizes, config.strides, strict=True)
        ]
    )
    usable = ((anchors[:, :2] + anchors[:, 2:]) / 2 < torch.tensor(resized[::-1]) - 1e-3).all(1)
    if margin is not None:
        usable &= inside_image(anchors, torch.tensor([resized]), margin)[0]
    scaled = torch.tensor(boxes * config.input.scale(*size))
    expected = box_iou(scaled, anchors[usable].double()).amax(1)
    found = best_anchor_iou(boxes, np.tile(size, (len(boxes), 1)), config)
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_16_pixel_object_has_a_quarter_of_the_smallest_anchor():
    found = best_anchor_iou(
        np.array([[100.0, 100, 116, 116]]), np.array([[800, 800]]), ModelConfig()
    )
    assert found == pytest.approx([0.25])
