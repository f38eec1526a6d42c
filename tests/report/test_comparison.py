import json

import numpy as np
import pytest

from frcnn.cli.main import main
from frcnn.config.model import ModelConfig
from frcnn.config.section import updated
from frcnn.metrics.bootstrap import interval, resample
from frcnn.metrics.matching import Matching
from frcnn.metrics.scoring import summarise
from frcnn.report.comparison import NOT_RECORDED
from frcnn.report.evaluation import write_evaluation
from tests.metrics.cases import simulated
from tests.report.browser import assert_clean_in_browser
from tests.report.test_evaluation import write_everything


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    for name, seed, noise in (("0", 0, 0.07), ("2", 0, 0.06), ("10", 1, 0.07)):
        write_evaluation(root / name, *simulated(seed, images=60, noise=noise))
        (root / name / "config.yaml").write_text(f"output: {name}\nseed: 0\noptim: {{lr: {noise}}}")
    return root


def compared(runs, output):
    assert main(["compare", f"runs={runs}", f"output={output}"]) == 0
    return json.loads((output / "comparison.json").read_text())


def test_a_run_does_not_differ_from_itself(sweep, tmp_path):
    comparison = compared(f"[{sweep / '0'},{sweep / '0'}]", tmp_path)
    nothing = {"value": 0, "interval": [0, 0], "verdict": "no clear difference"}
    assert list(comparison["runs"][1]["differences"].values()) == [nothing] * 5
    assert comparison["settings"] == {}


def test_a_sweep_is_paired_where_its_runs_share_their_data(sweep, tmp_path, capsys):
    comparison = compared(sweep, tmp_path)
    _, better, elsewhere = comparison["runs"]
    assert comparison["settings"] == {"optim.lr": [0.07, 0.06, 0.07]}
    assert [run["name"] for run in comparison["runs"]] == ["0", "2", "10"]
    spreads = np.ptp(list(comparison["class_AP"].values()), axis=1)
    assert len(spreads) == 3 and (np.diff(spreads) < 0).all()
    assert better["differences"]["AP"]["verdict"] == "better"
    alone = json.loads((sweep / "0/metrics.json").read_text())["intervals"]["AP"]
    assert np.ptp(better["differences"]["AP"]["interval"]) < np.ptp(alone) / 2
    assert elsewhere["differences"] == {}
    assert "scored on other data" in capsys.readouterr().out
    assert_clean_in_browser(tmp_path / "report.html")


def test_a_run_and_an_evaluation_differ_only_in_what_both_record(sweep, tmp_path):
    for name, keys in (("run", {}), ("again", {"input.mean": [0.5] * 3, "test.flip": True})):
        write_everything(tmp_path / name, *simulated(0), updated(ModelConfig(), keys))
    (tmp_path / "run/config.yaml").write_text("seed: 0\noptim: {lr: 0.1}")
    comparison = compared(
        f"[{tmp_path / 'run'},{tmp_path / 'again'},{sweep / '0'}]", tmp_path / "c"
    )
    assert comparison["settings"] == {
        "optim.lr": [0.1, NOT_RECORDED, 0.07],
        "model.test.flip": [False, True, NOT_RECORDED],
    }


def test_equally_good_detectors_are_seldom_told_apart():
    covered = []
    for seed in range(150):
        pair = [Matching.of(*simulated(seed, images=50, detector_seed=n)) for n in (1, 2)]
        change = np.subtract(*(summarise(matching)["coco"]["AP"] for matching in pair))
        low, high = interval(change, np.subtract(*(resample(m)["AP"] for m in pair)), lowest=-1)
        covered.append(low <= 0 <= high)
    assert 0.9 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize(
    ("runs", "output", "message"),
    [("0", "new", "two runs"), ("absent", "new", "no metrics.json"), (".", "0", "is kept")],
)
def test_mistakes_are_explained(sweep, capsys, runs, output, message):
    assert main(["compare", f"runs={sweep / runs}", f"output={sweep / output}"]) == 1
    assert message in capsys.readouterr().err
