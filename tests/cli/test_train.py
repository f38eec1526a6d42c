"""What the command line asks of the engine, which a recorder replaces here."""

import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from frcnn.cli.compose import GROUPS, Library
from frcnn.cli.main import main
from frcnn.config.run import RunConfig
from frcnn.config.section import nest, parse, to_flat, updated


@pytest.fixture
def engine(monkeypatch, tmp_path):
    def train(request):
        engine.requests.append(request)
        return engine.status

    engine = SimpleNamespace(train=train, requests=[], status=0)
    monkeypatch.setitem(sys.modules, "frcnn.engine.train", engine)
    monkeypatch.chdir(tmp_path)
    return engine


@pytest.fixture
def request_for(engine):
    def request_for(*words):
        assert main(["train", *words]) == 0
        return engine.requests[-1]

    return request_for


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def test_nothing_is_asked_for_by_default(request_for):
    request = request_for()
    assert (request.recipe, request.typed) == ({}, {})
    assert Path(request.output).parent == Path("runs")


@pytest.mark.parametrize(
    "choice", [f"{group}={name}" for group in GROUPS for name in Library().options(group)]
)
def test_every_built_in_file_gives_valid_settings(request_for, choice):
    assert parse(RunConfig, request_for(choice).recipe)


def test_a_chosen_group_beats_the_experiment(request_for):
    write("my ${x}, é/model/narrow.yaml", "roi: {width: 7}")
    write("my ${x}, é/model/deep.yaml", "roi: {convs: 4}")
    write(
        "my ${x}, é/experiment/mine.yaml",
        "# @package _global_\ndefaults: [override /model: deep]\n"
        "model: {roi: {width: 9}}\noptim: {lr: 1e-3}",
    )
    words = ["--config-dir", "my ${x}, é", "experiment=mine"]
    alone = request_for(*words)
    assert alone.recipe == {"model.roi.convs": 4, "model.roi.width": 9, "optim.lr": 0.001}
    mixed = request_for("model=narrow", *words, "optim.lr=0.5")
    assert mixed.recipe == {"model.roi.width": 7, "optim.lr": 0.001}
    assert mixed.typed == {"optim.lr": 0.5}
    assert request_for(*words, "model=null").recipe == {"model.roi.width": 9, "optim.lr": 0.001}


def test_a_users_own_train_file_needs_no_name_and_takes_any_group(request_for):
    write("mine/train.yaml", "defaults: [model: a, _self_]\nseed: 5")
    write("mine/model/a.yaml", "roi: {convs: 4}")
    write("mine/model/b.yaml", "roi: {width: 7}")
    write("mine/optim/slow.yaml", "lr: 0.5")
    assert request_for("-cp", "mine").recipe == {"model.roi.convs": 4, "seed": 5}
    changed = request_for("-cp", "mine", "model=b", "optim=slow")
    assert changed.recipe == {"model.roi.width": 7, "optim.lr": 0.5, "seed": 5}


def test_a_users_own_primary_config_is_composed(request_for):
    write(
        "mine/main.yaml", "defaults: [train, _self_, override model: vgg16]\nseed: 5\noutput: out"
    )
    request = request_for("-cd", "mine", "-cn", "main")
    assert request.recipe == request_for("model=vgg16").recipe | {"seed": 5}
    assert request.output == "out"


@pytest.mark.parametrize(
    "spelling",
    [
        "config=RUN/config.yaml",
        "config=RUN",
        "--config-path RUN --config-name config",
        "--config-dir=RUN --config-name=config.yaml",
    ],
)
def test_a_stored_config_reruns_as_it_is(request_for, spelling):
    changes = {"data.root": "${oc.env:HOME}/${ é", "data.train": "010", "data.val": "???"}
    config = updated(RunConfig(), changes | {"optim.lr": 1e-5, "fit": False})
    stored = {key: value for key, value in to_flat(config).items() if key != "output"}
    write("RUN/config.yaml", yaml.safe_dump(nest(stored)))
    request = request_for(*spelling.split(), "seed=1")
    assert parse(RunConfig, request.recipe) == config
    assert request.typed == {"seed": 1}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_edited_by_hand(request_for, encoding):
    text = "optim:\r\n  lr: 1e-4\r\ndata:\r\n  root: ~/größe\r\n"
    Path("config.yaml").write_bytes(text.encode(encoding))
    expected = {"optim.lr": 1e-4, "data.root": str(Path.home() / "größe")}
    assert request_for("config=config.yaml").recipe == expected


def test_a_group_file_cannot_read_the_environment(request_for):
    write("mine/data/secret.yaml", "root: ${oc.env:HOME}")
    assert request_for("-cd", "mine", "data=secret").recipe == {"data.root": "${oc.env:HOME}"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_target_: os.getcwd", "Unknown key _target_"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("optim: {lrr: 1}", "Did you mean optim.lr?"),
        ("optim: {lr: -1}", "optim.lr"),
        ("seed: [", "not valid YAML"),
        ("seed: &a [*a]", "seed"),
        ("a: &a [1]\nseed: [" + "*a," * 30 + "]", "aliases"),
        ("", "no settings"),
        ("defaults: [absent]", "absent"),
    ],
)
def test_a_bad_config_is_named(engine, capsys, text, message):
    write("bad.yaml", text)
    assert main(["train", "config=bad.yaml"]) == 1
    shown = capsys.readouterr().err
    assert "bad.yaml" in shown and message in shown
    assert not engine.requests


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=vgg", "Did you mean vgg16?"),
        ("modle=vgg16", "Did you mean model?"),
        ("config=absent.yaml", "absent.yaml"),
        ("--config-dir absent", "no folder absent"),
        ("--config-dir .", "Add --config-name"),
        ("--epochs 3", "key=value"),
        ("data.root=", "data.root"),
        ("-m optim.lr=1,-1", "optim.lr=-1"),
    ],
)
def test_a_mistake_stops_everything_before_it_starts(engine, capsys, words, message):
    assert main(["train", *words.split()]) == 1
    assert message in capsys.readouterr().err
    assert not engine.requests and not Path("runs").exists()


def test_a_sweep_numbers_its_folders(engine):
    assert main(["train", "seed=1,2", "-m", "model.rpn.matcher=max_iou,greedy", "output=a,b"]) == 0
    assert [(request.output, *request.typed.values()) for request in engine.requests] == [
        ("a,b/0", 1, "max_iou"),
        ("a,b/1", 1, "greedy"),
        ("a,b/2", 2, "max_iou"),
        ("a,b/3", 2, "greedy"),
    ]


def test_a_stopped_run_ends_the_sweep_and_its_command_continues_it(engine):
    engine.status = 143
    assert main(["train", "-m", "seed=1,2", "data.root=it's $here"]) == 143
    [stopped] = engine.requests
    engine.status = 0
    python, *module, command = shlex.split(stopped.command)[:4]
    assert (python, module) == (sys.executable, ["-m", "frcnn"])
    assert main([command, *shlex.split(stopped.command)[4:]]) == 0
    _, resumed, _ = engine.requests
    assert (resumed.output, resumed.typed) == (stopped.output, stopped.typed)
    assert resumed.command == stopped.command


def test_the_command_under_torchrun(request_for, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    launcher, *words = shlex.split(request_for("output=out").command)
    assert Path(launcher).name == "torchrun"
    assert words == ["--nproc-per-node", "8", "train.py", "output=out"]


def test_later_ranks_make_no_folder(engine, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert main(["train"]) == 0
    assert not Path("runs").exists()


def test_runs_started_in_the_same_second_get_their_own_folders(request_for, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda _: "runs/now")
    Path("runs/now").mkdir(parents=True)
    assert request_for().output == str(Path("runs/now_2"))
