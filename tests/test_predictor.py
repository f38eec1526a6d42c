import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.ops import box_iou

import frcnn
from frcnn.model_file import read_model
from frcnn.structures import Images
from frcnn.tiles import Tiling
from tests.tiny_models import CLASSES, picture, write_tiny_model

THRESHOLDS = (0.3, 0.6, 0.9)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "m.safetensors", None, THRESHOLDS)


@pytest.fixture(scope="module")
def predictor(checkpoint):
    return frcnn.load(checkpoint, "cpu")


def assert_same(results, atol=0):
    first, *others = results
    assert len(first) > 5
    for other in others:
        assert (other.names, other.width, other.height) == (first.names, first.width, first.height)
        np.testing.assert_allclose(other.boxes, first.boxes, rtol=0, atol=atol)
        np.testing.assert_allclose(other.scores, first.scores, rtol=0, atol=atol)


def test_importing_frcnn_does_not_import_torch():
    code = "import sys, frcnn; assert 'load' in dir(frcnn); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_boxes_are_the_networks_in_the_original_pixels(checkpoint, predictor):
    large = Image.fromarray(picture(192, 288))
    small = torch.nn.functional.interpolate(
        torch.tensor(np.array(large)).permute(2, 0, 1)[None],
        (64, 96),
        None,
        "bilinear",
        antialias=True,
    )
    with torch.no_grad():
        raw = read_model(checkpoint).build()(Images(small, torch.tensor([[64, 96]])))
    [found] = predictor.predict(large, threshold=0)
    assert (found.width, found.height, found.file) == (288, 192, None)
    np.testing.assert_allclose(found.boxes, 3 * raw.boxes[raw.valid], atol=0.01)
    assert found.names == [CLASSES[label] for label in raw.labels[raw.valid]]


def test_a_file_its_image_and_its_array_agree(predictor, tmp_path):
    path = tmp_path / "large.jpg"  # large enough that a reduced decoding would be tempting
    Image.fromarray(picture(600, 800)).save(path)
    array = np.asarray(Image.open(path))
    backwards = array[..., ::-1].copy()[..., ::-1]
    results = predictor.predict([path, str(path), Image.open(path), array, backwards], threshold=0)
    assert_same(results)
    assert [found.file for found in results] == [str(path)] * 2 + [None] * 3
    assert_same(results[:1] + predictor.predict(np.stack([array, array]), threshold=0))


def test_copies_in_other_modes_and_orientations_agree(predictor, tmp_path):
    grey = Image.fromarray(picture(150, 210)).convert("L")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grey.convert("RGB").save(tmp_path / "plain.png")
    grey.save(tmp_path / "grey.png")
    grey.convert("RGBA").save(tmp_path / "rgba.png")
    Image.fromarray(np.asarray(grey, np.uint16) * 257).save(tmp_path / "deep.png")
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    files = list(tmp_path.iterdir())
    assert_same(predictor.predict([*files, *map(Image.open, files)], threshold=0))


def test_the_batch_changes_nothing(predictor):
    sizes = [(64, 96), (90, 60), (64, 90), (40, 200), (70, 100), (90, 60), (64, 96)]
    pictures = [picture(*size, seed) for seed, size in enumerate(sizes)]
    alone = [predictor.predict(each, threshold=0)[0] for each in pictures]
    together = predictor.predict(iter(pictures), threshold=0, batch_size=5)
    for pair in zip(alone, together, strict=True):
        assert_same(pair, atol=5e-3)


@pytest.mark.parametrize(
    ("threshold", "least"),
    [(None, THRESHOLDS), (0.45, [0.45] * 3), ({CLASSES[2]: 0.1}, [0.3, 0.6, 0.1]), (1, [1] * 3)],
)
def test_thresholds(predictor, threshold, least):
    [everything] = predictor.predict(picture(90, 120), threshold=0)
    [found] = predictor.predict(picture(90, 120), threshold=threshold)
    kept = everything.scores >= np.array(least)[everything.labels]
    assert len(found) == kept.sum() < len(everything)
    np.testing.assert_array_equal(found.boxes, everything.boxes[kept])


def test_a_model_without_thresholds_uses_a_half(tmp_path):
    predictor = frcnn.load(write_tiny_model(tmp_path / "m.safetensors"), "cpu")
    assert predictor.thresholds == dict.fromkeys(CLASSES, 0.5)


def test_overrides(checkpoint):
    predictor = frcnn.load(checkpoint, "cpu", overrides={"test.max_detections": 3})
    assert len(predictor.predict(picture(64, 96), threshold=0)[0]) == 3


def test_a_stream_takes_a_frame_only_when_asked(predictor):
    frames = iter([picture(64, 96)] * 3)
    next(predictor.stream(frames))
    assert len(list(frames)) == 2


def test_a_tile_is_seen_as_a_picture_of_its_own(predictor):
    large = picture(64, 300)
    [tiled] = predictor.predict(large, threshold=0, tile=64, batch_size=3)
    [last] = predictor.predict(large[:, -64:], threshold=0)
    beyond_other_tiles = last.boxes[last.boxes[:, 0] > 20] + [236, 0, 236, 0]
    gaps = np.abs(beyond_other_tiles[:, None] - tiled.boxes).max(2).min(1)
    assert (tiled.width, tiled.height) == (300, 64)
    assert len(gaps) > 3 and np.median(gaps) < 0.01
    assert_same([predictor.predict(large, threshold=0, tile=side)[0] for side in (None, 300)])


def test_tiles_are_joined_without_the_duplicates_of_soft_nms(checkpoint, monkeypatch):
    def most_overlap(found):
        boxes, same_class = torch.from_numpy(found.boxes), found.labels[:, None] == found.labels
        return np.triu(box_iou(boxes, boxes).numpy() * same_class, 1).max()

    soft = frcnn.load(checkpoint, "cpu", overrides={"test.nms": "soft", "test.nms_iou": 0.01})
    assert most_overlap(soft.predict(picture(64, 100), threshold=0)[0]) > 0.01
    parts = []
    monkeypatch.setattr(Tiling, "join", lambda _, found, frames: parts.extend(found) or found[0])
    soft.predict(picture(64, 100), threshold=0, tile=64)
    assert max(map(most_overlap, parts)) <= 0.01


@pytest.mark.parametrize("size", [(1, 1), (1, 500), (500, 2)])
def test_extreme_shapes(predictor, size):
    [found] = predictor.predict(np.zeros((*size, 3), np.uint8), threshold=0)
    assert (found.height, found.width) == size
    assert ((found.boxes >= 0) & (found.boxes <= size[::-1] * 2)).all()


@pytest.mark.parametrize(
    ("pictures", "options", "message"),
    [
        ("absent.jpg", {}, "absent.jpg"),
        (["absent.jpg", "also.jpg"], {}, "absent.jpg"),
        (None, {}, "A picture is a path"),
        (torch.zeros(3, 8, 8), {}, "numpy"),
        (np.zeros((3, 40, 40), np.uint8), {}, r"\[3, 40, 40\]"),
        ([], {"threshold": 50}, "threshold=50"),
        ([], {"threshold": {"dog": 0.5}}, "'dog'"),
        ([], {"tile": True}, "tile=True"),
        ([], {"tile_overlap": 64}, "tile_overlap=64"),
        ([], {"batch_size": 0}, "batch_size=0"),
    ],
)
def test_mistakes_are_named(predictor, pictures, options, message):
    with pytest.raises(frcnn.UserError, match=message):
        predictor.predict(pictures, **options)
