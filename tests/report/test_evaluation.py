import html
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from frcnn.config.model import ModelConfig
from frcnn.metrics.funnel import Trace, trials
from frcnn.metrics.results_file import read_results
from frcnn.metrics.scoring import score
from frcnn.report.drawing import RED, draw_boxes
from frcnn.report.evaluation import write_evaluation
from frcnn.report.terminal import print_table, progress
from tests.metrics.cases import fed_back, results_of, simulated, split_of
from tests.report.browser import assert_clean_in_browser

NAMES = ("<script>", "=1+1", "[red]", "${x}", "größe", "{{ 7 }}", ":smile:")
CURVES = {
    "loss/rpn_class": [(step, 1 / step) for step in range(1, 400)],
    "loss/roi_box": [(1, float("nan"))],
    "val/AP": [(400, 0.5)],
    "val/loss": [],
}


def write_everything(folder, annotations, results, config=None):
    config, objects = config or ModelConfig(), len(annotations.labels)
    recovered = np.ones((objects, len(trials(config))), bool)
    trace = Trace(np.arange(objects) % 6, np.full((objects, 2), 50.0), recovered)
    extras = {"proposals": results, "trace": trace, "model_config": config, "curves": CURVES}
    return write_evaluation(folder, annotations, results, **extras)


def test_the_files_agree_with_the_scorer(tmp_path):
    annotations, results = simulated(0)
    write_everything(tmp_path, annotations, results)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    again = score(annotations, read_results(tmp_path / "detections.json", annotations))
    assert {key: metrics[key] for key in again} == again
    low, high = metrics["intervals"]["AP"]
    assert 0 < low < metrics["coco"]["AP"] < high < 1
    assert f"{low:.3f} – {high:.3f}" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_names_come_out_as_typed(tmp_path, capsys):
    annotations, results = simulated(0, classes=len(NAMES))
    files = tuple(f"{NAMES[0]}{n}.jpg" for n in range(len(annotations)))
    write_everything(tmp_path, replace(annotations, classes=NAMES, files=files), results)
    page, printed = (tmp_path / "report.html").read_text(encoding="utf-8"), capsys.readouterr().out
    assert "<script" not in page
    for name in NAMES:
        assert f"<td>{html.escape(name)}</td>" in page
        assert f"\n{name} " in printed
    assert tuple(json.loads((tmp_path / "metrics.json").read_bytes())["per_class"]) == NAMES


@pytest.mark.parametrize(
    ("objects", "found", "ap"),
    [
        ([], [], None),
        ([], [(0, 0, 0.9, 0, 0, 9, 9)], None),
        ([(0, 0, 0, 9, 9)], [], 0),
        ([(0, 0, 0, 9, 9)], [(0, 0, 0.9, 0, 0, 9, 9)], 1),
        ([(0, 0, 0, 9, 9)], [(0, 0, 0.9, 900, 900, 1e30, 1e30), (0, 1, 7, 50, 50, 50, 50)], 0),
    ],
)
@pytest.mark.parametrize("side", [400, 0])
def test_extreme_cases_get_a_report(tmp_path, objects, found, ap, side):
    annotations = split_of([objects], sizes=np.full((1, 2), side))
    assert write_everything(tmp_path, annotations, results_of(*found))["coco"]["AP"] == ap
    for name in ("metrics.json", "analysis.json"):
        assert "NaN" not in (tmp_path / name).read_text()


def test_a_raised_cap_is_stated(tmp_path, capsys):
    annotations = split_of([[(0, 2 * n, 0, 2 * n + 2, 8) for n in range(150)]])
    write_evaluation(tmp_path, annotations, fed_back(annotations))
    assert "Up to 200 detections" in capsys.readouterr().out
    assert "up to 200" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("classes", [3, 80])
def test_the_page_is_clean_in_a_browser(tmp_path, classes):
    annotations, results = simulated(0, images=100, classes=classes)
    Image.new("RGB", (400, 400), "tan").save(tmp_path / "picture.png")
    names = (NAMES[0], "long_" * 20, *annotations.classes[2:])
    annotations = replace(annotations, classes=names, files=(str(tmp_path / "picture.png"),) * 100)
    write_everything(tmp_path, annotations, results)
    assert_clean_in_browser(tmp_path / "report.html")


def test_boxes_follow_a_resized_picture_and_leave_the_original():
    picture = np.zeros((50, 100, 3), np.uint8)
    boxes = [[10, 10, 50, 40], [np.nan] * 4, [90, 45, 500, 20]]
    drawn = draw_boxes(picture, boxes, ["größe", "", "猫\n"], colours=[RED] * 3, long_side=400)
    assert drawn.size == (400, 200) and not picture.any()
    assert [drawn.getpixel((x, 120)) for x in (40, 120, 200)] == [RED, (0, 0, 0), RED]


def test_captions_do_not_bury_small_objects_in_a_large_picture():
    drawn = draw_boxes(np.zeros((1500, 2000, 3), np.uint8), [[900, 900, 940, 940]], ["car 0.90"])
    left, top, right, bottom = drawn.getbbox()
    assert 40 < right - left < 60 and 50 < bottom - top < 60


def test_a_log_gets_whole_rows_no_control_codes_and_no_bar(capsys):
    with progress("[red]", total=2) as bar:
        bar.advance()
    assert not capsys.readouterr().out.strip()
    print_table("title", ["name", "AP"], [["x" * 200, 0.5], ["\x1b[2J", None]])
    *_, long, escaped = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (long, escaped) == (["x" * 200, "0.500"], ["\\x1b[2J", "-"])
