import numpy as np
import pytest
import torch
from PIL import Image

from frcnn.config.model import InputConfig
from frcnn.config.run import AugmentConfig
from frcnn.data.transforms import View, make_sample, plain_view, random_view, render
from tests.data.scenes import coloured_boxes, labels_only

INPUT = InputConfig(short_side=96, long_side=160)
AUGMENTS = {
    "flip": AugmentConfig(),
    "scale": AugmentConfig(short_sides=(48, 200), long_side=260, scale_range=(0.6, 1.5)),
    "crop": AugmentConfig(scale_range=(0.8, 2.5), crop=(64, 96)),
    "brightness": AugmentConfig(brightness=0.2, crop=(100, 80)),
}


def extent(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("augment", AUGMENTS.values(), ids=AUGMENTS)
@pytest.mark.parametrize(
    ("frame", "suffix"), [((75, 121), "png"), ((150, 91), "png"), ((601, 907), "jpg")]
)
def test_boxes_stay_on_their_objects(augment, frame, suffix, tmp_path):
    split = coloured_boxes(tmp_path, [frame], [3], suffix)
    checked = 0
    for seed in range(25):
        view = random_view(frame, INPUT, augment, np.random.default_rng(seed))
        sample, pixels = make_sample(split, 0, view, 0), render(split.files[0], view).numpy()
        assert pixels.shape == (*view.size, 3)
        painted = pixels > 127
        for label in set(range(3)) - set(sample.labels):
            assert not painted[..., label].any()
        for box, label in zip(sample.boxes, sample.labels, strict=True):
            if min(box[2:] - box[:2]) > 2:
                np.testing.assert_allclose(box, extent(painted[..., label]), atol=0.75)
                checked += 1
    assert checked >= 25


@pytest.mark.parametrize("frame", [(1, 900), (900, 3), (33, 4000)])
def test_a_thin_picture_keeps_a_pixel(frame, tmp_path):
    (file,) = coloured_boxes(tmp_path, [frame], suffix="jpg").files
    view = random_view(frame, INPUT, AugmentConfig(), np.random.default_rng(0))
    assert render(file, view).shape == (*view.size, 3) and min(view.size) == 1


def test_random_views_keep_to_their_settings():
    augment = AugmentConfig(flip=0.25, short_sides=(50, 100), long_side=120)
    rng = np.random.default_rng(0)
    views = [random_view((200, 300), INPUT, augment, rng) for _ in range(400)]
    assert {view.size for view in views} == {(50, 75), (80, 120)}
    assert 0.18 < np.mean([view.flip for view in views]) < 0.32

    augment = AugmentConfig(crop=(64, 32))
    views = [random_view((192, 96), INPUT, augment, rng) for _ in range(400)]
    assert {view.size for view in views} == {(64, 32)}  # turned to suit a tall picture
    corners = np.array([view.corner for view in views])
    assert corners.min(0).tolist() == [0, 0]
    assert (corners.max(0) + views[0].window).tolist() == [192, 96]


def test_objects_are_filtered_after_the_crop():
    split = labels_only([(100, 100)], [5], crowd=[False, False, False, False, True])
    inside, outside, sliver, half = [0, 0, 9, 9], [60, 0, 70, 9], [49, 0, 59, 9], [45, 0, 55, 9]
    split.boxes[:] = [inside, outside, sliver, half, sliver]
    view = View((100, 100), (0, 0), (50, 50), (100, 100), flip=True)
    assert make_sample(split, 0, view, 0).rows.tolist() == [0, 2, 3, 4]
    sample = make_sample(split, 0, view, 0, min_visible=0.3)
    assert sample.rows.tolist() == [0, 3, 4]  # a crowd's sliver is still not background
    assert sample.boxes.tolist() == [[82, 0, 100, 18], [0, 0, 10, 18], [0, 0, 2, 18]]
    assert (sample.labels.tolist(), sample.ignore.tolist()) == ([0, 0, 1], [False, False, True])


def test_a_cut_object_is_ignored_unless_no_window_could_show_more():
    split = labels_only([(100, 100)], [4])
    at_edge, nearly, half, too_long = (
        (-9, 5, 9, 15),
        (41, 0, 51, 9),
        (45, 0, 55, 9),
        (0, 20, 99, 29),
    )
    split.boxes[:] = [at_edge, nearly, half, too_long]
    view = View((100, 100), (0, 0), (50, 50), (100, 100))
    assert make_sample(split, 0, view, 0, ignore_cut=0.8).ignore.tolist() == [0, 0, 1, 0]
    assert not split.ignore.any()


def test_a_box_with_no_area_is_left_out():
    split = labels_only([(50, 50)], [3])
    split.boxes[:] = [[5, 5, 5, 9], [1, 1, 9, 9], [50, 0, 60, 9]]
    assert make_sample(split, 0, plain_view((50, 50), INPUT), 0).rows.tolist() == [1]


def test_a_large_photo_is_decoded_small_in_training_alone(tmp_path, monkeypatch):
    frame, shapes = (768, 1024), []
    (file,) = coloured_boxes(tmp_path, [frame], suffix="jpg").files
    monkeypatch.setattr("frcnn.data.transforms.resize", lambda p, _: shapes.append(p.shape) or p)
    render(file, random_view(frame, INPUT, AugmentConfig(), np.random.default_rng(0)))
    render(file, plain_view(frame, INPUT))
    assert shapes == [(96, 128, 3), (768, 1024, 3)]


def test_contrast_turns_about_mid_grey_and_clips(tmp_path):
    Image.fromarray(np.array([[0, 100, 128, 250]], np.uint8)).save(tmp_path / "grey.png")
    view = View((1, 4), (0, 0), (1, 4), (1, 4), contrast=1.25, brightness=10)
    pixels = render(str(tmp_path / "grey.png"), view)
    assert pixels.dtype == torch.uint8
    assert pixels[0, :, 0].tolist() == [0, 103, 138, 255]
