"""How the check runs its parts, which stand-ins replace here."""

import json
import sys

import pytest
import torch

from scripts import gpu_check

STAND_IN = """
import pathlib, sys, time
name, device, folder = sys.argv[1:]
pathlib.Path(folder, "figures.json").write_text('{"summary": "on %s"}' % device)
if name == "hangs":
    time.sleep(600)
assert name != "fails", "the cause"
"""
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(gpu_check, "PART_COMMAND", (sys.executable, "-c", STAND_IN))
    monkeypatch.setattr(gpu_check, "checks", lambda _: ["fails", "passes"])
    monkeypatch.setattr(gpu_check, "timings", lambda _: ["times"])


def test_a_failure_stops_no_other_part_and_keeps_its_figures(tmp_path):
    output = tmp_path / "check.json"
    assert gpu_check.main(["device=cpu", f"output={output}"]) == 1
    parts = json.loads(output.read_text())["parts"]
    assert [part["status"] for part in parts.values()] == ["failed", "passed", "passed"]
    assert parts["fails"]["summary"] == "on cpu"
    assert parts["fails"]["log"][-1] == "AssertionError: the cause"


def test_parts_past_the_deadline_are_ended_or_never_started(tmp_path):
    part = gpu_check.Running("hangs", CPU, tmp_path)
    assert part.end()["status"] == "out of time"
    assert part.process.returncode < 0
    assert gpu_check.run_parts(["hangs"], 1, 0, CPU) == {"hangs": {"status": "out of time"}}


def test_an_earlier_result_is_kept(tmp_path):
    output = tmp_path / "check.json"
    output.write_text("earlier")
    assert gpu_check.main(["device=cpu", f"output={output}"]) == 1
    assert output.read_text() == "earlier"
