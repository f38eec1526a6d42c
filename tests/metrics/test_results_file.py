import json
from dataclasses import replace

import numpy as np
import pytest

from frcnn.errors import UserError
from frcnn.metrics import results_file
from frcnn.metrics.results_file import read_results, write_results
from tests.metrics.cases import simulated, split_of

SPLIT = split_of([[], [(1, 10, 20, 40, 60)]], ("a", "größe"), image_ids=(2**40, 7))
ROW = {"image_id": 7, "category_id": 2, "bbox": [10, 20, 30, 40], "score": 0.5}


def text_of(**changes):
    return json.dumps([ROW | changes], ensure_ascii=False, indent=1)


def read(tmp_path, content, split=SPLIT, **options):
    path = tmp_path / "results.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_results(path, split, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_written_file_reads_back_with_the_users_ids(tmp_path, dtype):
    annotations, results = simulated(0)
    annotations = replace(
        annotations, image_ids=tuple(f"{n:03}" for n in range(30)), class_ids=(90, 0, 5)
    )
    results = replace(
        results, boxes=results.boxes.astype(dtype), scores=results.scores.astype(dtype)
    )
    write_results(tmp_path / "out.json", annotations, results)
    rows = json.loads((tmp_path / "out.json").read_text())
    assert {row["category_id"] for row in rows} == {90, 0, 5}
    assert rows[0]["image_id"] == f"{results.image_index[0]:03}"
    for name, column in vars(read_results(tmp_path / "out.json", annotations)).items():
        np.testing.assert_allclose(column, getattr(results, name), rtol=1e-15)


@pytest.mark.parametrize(
    "content",
    [
        text_of().encode("utf-8-sig"),
        text_of().encode("utf-16"),
        "\r\n" + text_of().replace("\n", "\r\n") + "\r\n\r\n",
        text_of(image_id="7", category_id="2", score="0.5", bbox=["10", "20.0", "3e1", 40]),
        text_of(image_id=7.0, category_id=2.0),
        text_of(image_id="000007"),
        text_of(image_id="1.jpg", category_id="größe"),
        text_of(category_id="gro\u0308ße"),
        text_of(category_id=9),
        text_of(area=3, segmentation=[[1, 2]]),
        json.dumps({"images": [], "annotations": [ROW]}),
    ],
)
def test_ordinary_forms_read_alike(tmp_path, content):
    results = read(tmp_path, content, labels_by_id={2: 1, 9: 1})
    assert [column.tolist() for column in vars(results).values()] == [
        [1],
        [[10, 20, 40, 60]],
        [0.5],
        [1],
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text_of(bbox=[float("nan")] * 4), "NaN"),
        (text_of(score="nan"), "detection 1: .*not a finite number"),
        (text_of(image_id=8), "image_id 8 is not in the split val"),
        (text_of(category_id=0), "category_id 0 is not in .* 1, 2"),
        (text_of(bbox=[40, 60, -30, -40]), "negative"),
        (text_of(bbox=[0.1, 0.2, 0.3, 0.4]), "normalised"),
        (text_of(bbox=[1, 2, 3]), r"\$\[0\].bbox"),
        (text_of().replace("score", "confidence"), "score"),
        (text_of()[:-9], "truncated"),
        ("", "not a COCO results file"),
        pytest.param('[{"x":' + "[" * 100_000, "not a COCO results file", id="deep"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    with pytest.raises(UserError, match=f"results.json.*{message}"):
        read(tmp_path, content)


def test_an_id_with_two_readings_is_not_guessed(tmp_path):
    split = replace(SPLIT, image_ids=("07", "007"))
    assert read(tmp_path, text_of(image_id="007"), split).image_index.tolist() == [1]
    with pytest.raises(UserError, match="image_id 7"):
        read(tmp_path, text_of(), split)


def test_empty_and_oversized_files(tmp_path, monkeypatch):
    assert read(tmp_path, "[]").boxes.shape == (0, 4)
    monkeypatch.setattr(results_file, "MAX_BYTES", 10)
    with pytest.raises(UserError, match="is over"):
        read(tmp_path, text_of())
