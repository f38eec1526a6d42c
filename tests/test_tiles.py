import numpy as np
import pytest

from frcnn.tiles import Found, Tiling


def seen(objects, labels, window, score=0.9):
    """What a perfect detector reports in a window: the visible part of each object."""
    parts = (objects - window[[0, 1, 0, 1]]).clip(0, np.tile(window[2:] - window[:2], 2))
    visible = (parts[:, 2:] - parts[:, :2]).min(1) > 0
    scores = np.full(len(parts), score, np.float32)
    return Found(parts.astype(np.float32), scores, np.asarray(labels)).where(visible)


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_picture_and_overlap(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(20, 900, 2).tolist()
    tiling = Tiling(int(rng.integers(32, 200)), rng.uniform(0.05, 0.75))
    whole, *tiles = tiling.windows(height, width).tolist()
    assert whole == [0, 0, width, height]
    for axis, length in enumerate((width, height)):
        starts, ends = np.unique([tile[axis::2] for tile in tiles or [whole]], axis=0).T
        assert (starts[0], ends[-1]) == (0, length)
        assert (ends - starts == min(tiling.side, length)).all()
        assert (ends[:-1] - starts[1:] >= tiling.side * tiling.overlap).all()


@pytest.mark.parametrize("overview_sees", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_each_object_comes_back_once_and_whole(seed, overview_sees):
    """Objects from far smaller than the overlap to several tiles long."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 300, (12, 2))
    objects = np.hstack([corners, corners + np.exp(rng.uniform(1.5, 5.6, (12, 2)))])
    tiling = Tiling(100)
    windows = tiling.windows(600, 580)
    found = [seen(objects, range(12), window) for window in windows]
    if not overview_sees:
        found[0] = found[0].where(np.zeros(12, bool))
    joined = tiling.join(found, windows)
    assert sorted(joined.labels) == list(range(12))
    np.testing.assert_allclose(joined.boxes, objects[joined.labels], atol=1e-3)


def test_a_row_of_touching_objects_stays_apart():
    objects = np.array([[x, 40, x + 30, 70] for x in range(3, 360, 27)], float)
    tiling = Tiling(100)
    windows = tiling.windows(100, 400)
    joined = tiling.join([seen(objects, [0] * len(objects), w) for w in windows], windows)
    np.testing.assert_allclose(np.sort(joined.boxes, axis=0), objects)


@pytest.mark.parametrize(("inside_another", "labels"), [(True, [0]), (False, [1])])
def test_a_cut_part_of_an_object_is_not_reported_as_another_class(inside_another, labels):
    tiling = Tiling(100)
    windows = tiling.windows(100, 180)
    whole = np.array([[85.0, 30, 150, 70]])[: int(inside_another)]
    found = [seen(whole, np.zeros(len(whole), int), window) for window in windows]
    found[1] = seen(np.array([[85.0, 40, 100, 60]]), [1], windows[1], score=0.99)
    assert tiling.join(found, windows).labels.tolist() == labels


def test_nothing_found_in_any_tile():
    tiling = Tiling(100)
    windows = tiling.windows(250, 250)
    nothing = [seen(np.empty((0, 4)), np.empty(0, int), window) for window in windows]
    assert tiling.join(nothing, windows).boxes.shape == (0, 4)
