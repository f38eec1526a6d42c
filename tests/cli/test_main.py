import logging
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from frcnn.cli.main import COMMANDS, main
from frcnn.config.run import DataConfig
from frcnn.config.section import PathText, Section
from frcnn.errors import UserError

ROOT = Path(__file__).parents[2]


class Options(Section, frozen=True):
    checkpoint: PathText
    data: DataConfig = DataConfig()
    model: dict[str, Any] = {}
    output: PathText | None = None


@pytest.fixture
def run_as_command(monkeypatch, tmp_path):
    def run_as_command(run, *words):
        module = SimpleNamespace(Options=Options, run=run)
        monkeypatch.setitem(sys.modules, "frcnn.cli.predict", module)
        return main(["predict", *words])

    monkeypatch.chdir(tmp_path)
    return run_as_command


def test_help_lists_the_commands_without_heavy_imports():
    command = [sys.executable, "-X", "importtime", "-m", "frcnn", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "msgspec" in imported
    assert not imported & {"torch", "numpy", "hydra", "rich", "PIL"}
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_lists_its_keys(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert "\n  output" in capsys.readouterr().out


@pytest.mark.parametrize("script", ["train.py", "evaluate.py"])
def test_a_typo_ends_in_one_line_before_torch_is_imported(script, tmp_path):
    command = [sys.executable, "-X", "importtime", ROOT / script, "data.rot=x"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    lines = [line for line in done.stderr.splitlines() if not line.startswith("import time")]
    assert done.returncode == 1
    assert lines == ["Error: Unknown key data.rot. Did you mean data.root?"]
    assert " torch\n" not in done.stderr


def test_an_unknown_command_suggests_the_nearest(capsys):
    assert main(["eval"]) == 1
    assert "Did you mean evaluate?" in capsys.readouterr().err


def test_options_arrive_typed_with_their_folder(run_as_command):
    seen = []
    words = ["-m", "checkpoint=a,b", "data.val=010", "model.test.flip=false,true", "output=out"]
    assert run_as_command(seen.append, *words) == 0
    assert seen == [
        Options("a,b", DataConfig(val="010"), {"test": {"flip": False}}, "out/0"),
        Options("a,b", DataConfig(val="010"), {"test": {"flip": True}}, "out/1"),
    ]


def test_a_required_key_is_named(run_as_command, capsys):
    assert run_as_command(print) == 1
    assert "checkpoint=... is required" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UserError("[red]a\x1b.xml is bad"), 1, "Error: [red]a\\x1b.xml is bad\n"),
        (PermissionError(13, "Permission denied", "out"), 1, "Permission denied: 'out'"),
        (ModuleNotFoundError(name="onnxscript"), 1, "export extra"),
        (KeyboardInterrupt(), 130, "Interrupted"),
    ],
)
def test_a_failure_is_one_line_and_leaves_no_folder(run_as_command, capsys, error, status, message):
    def fail(options):
        raise error

    assert run_as_command(fail, "checkpoint=a") == status
    shown = capsys.readouterr().err
    assert message in shown and shown.count("\n") == 1
    assert not list(Path().glob("runs/*"))


def test_a_bug_keeps_its_traceback(run_as_command):
    with pytest.raises(ZeroDivisionError):
        run_as_command(lambda options: 1 / 0, "checkpoint=a")


@pytest.mark.parametrize(
    ("rank", "expected"),
    [("0", "[red]x[/red] :smile:\nWarning: careful\nError: broken\n"), ("1", "Error: broken\n")],
)
def test_the_log_is_shown_as_written(run_as_command, monkeypatch, capsys, rank, expected):
    def talk(options):
        log = logging.getLogger("frcnn.example")
        log.info("[red]x[/red] :smile:")
        log.warning("careful")
        log.error("broken")
        logging.getLogger("library").info("chatter")

    monkeypatch.setenv("RANK", rank)
    run_as_command(talk, "checkpoint=a")
    assert capsys.readouterr().out == expected
