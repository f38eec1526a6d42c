"""Figures that other evaluators publish for their own examples."""

import json

import pytest

from frcnn.cli.main import main
from frcnn.data.dataset import load_dataset
from frcnn.metrics.matching import Matching
from frcnn.metrics.scoring import voc_figures
from tests.metrics.cases import results_of, split_of

COCO_AP = [0.5045806987, 0.6969727247, 0.5729816670, 0.5856257209, 0.5193996948, 0.5013978986]
COCO_AR = [0.3868127796, 0.5936795763, 0.5953529829, 0.6398109626, 0.5664205979, 0.5642905983]


@pytest.mark.parametrize("scorer", ["fast", "pycocotools"])
def test_coco(real_data, tmp_path, scorer):
    stem = real_data / "vectors/coco/instances_val2014"
    files = [f"data.root={stem}_100.json", f"detections={stem}_fakebbox100_results.json"]
    assert main(["evaluate", *files, f"output={tmp_path}", f"scorer={scorer}"]) == 0
    figures = json.loads((tmp_path / "metrics.json").read_text())["coco"]
    assert list(figures.values()) == pytest.approx(COCO_AP + COCO_AR, abs=1e-10)


def rows_in(file):
    """Any score, then corners, from `class [score] left top width height` in inclusive pixels."""
    for line in filter(str.strip, file.read_text().splitlines()):
        *score, left, top, width, height = map(float, line.split()[1:])
        yield *score, left - 1, top - 1, left + width, top + height


def figures_of(annotations, folder, iou):
    files = sorted(folder.glob("*.txt"))
    rows = [(annotations.image_ids.index(f.stem), 0, *row) for f in files for row in rows_in(f)]
    figures = voc_figures(Matching.of(annotations, results_of(*rows)), iou)
    return figures["mAP"][0], figures["mAP07"][0]


@pytest.mark.parametrize(
    ("iou", "expected"),
    [
        (0.1, (0.3371980676, 0.3333333333)),
        (0.3, (0.2456866804, 0.2683982683)),
        (0.5, (0.0222222222, 0.0303030303)),
    ],
)
def test_voc_seven(real_data, iou, expected):
    folder = real_data / "vectors/voc_seven"
    files = sorted(folder.glob("groundtruths/*.txt"))
    objects = [[(0, *row) for row in rows_in(file)] for file in files]
    annotations = split_of(objects, image_ids=tuple(file.stem for file in files))
    assert figures_of(annotations, folder / "detections", iou) == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize(("iou", "expected"), [(0.5, (0.8958, 0.8864)), (0.75, (0.5097, 0.4924))])
def test_voc_cats(real_data, iou, expected):
    folder = real_data / "vectors/voc_cats"
    [annotations] = load_dataset(folder / "gts_vocpascal_format").splits.values()
    figures = figures_of(annotations, folder / "dets_classname_abs_xywh", iou)
    assert figures == pytest.approx(expected, abs=5e-5)
