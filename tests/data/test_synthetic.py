import numpy as np

from frcnn.data import synthetic
from frcnn.data.dataset import load_dataset
from frcnn.data.synthetic import CLASSES, Scene, draw_scene, write_shapes


def test_a_box_fits_its_shape_tightly(monkeypatch):
    clutter = synthetic._clutter
    monkeypatch.setattr(synthetic, "_clutter", lambda *a: clutter(*a).point(lambda _: 1))
    labels = set()
    for seed in range(30):
        picture, [(label, box)] = draw_scene(Scene(objects=(1, 1)), np.random.default_rng(seed))
        left, top, width, height = box
        drawn = picture.point(lambda value: value != 1).getbbox()
        assert drawn == (left, top, left + width, top + height)
        labels.add(label)
    assert len(labels) == len(CLASSES)


def test_the_set_repeats_exactly_and_its_splits_share_no_picture(tmp_path):
    first, second = (write_shapes(tmp_path / name, {"train": 6, "val": 6}) for name in "ab")
    files = [file for file in first.rglob("*") if file.is_file()]
    assert len({file.read_bytes() for file in files}) == len(files) == 14
    for file in files:
        assert file.read_bytes() == (second / file.relative_to(first)).read_bytes()
    train = load_dataset(first).select("train")
    assert (train.classes, len(train)) == (CLASSES, 6)
