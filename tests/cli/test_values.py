import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frcnn.cli.overrides import read_overrides
from frcnn.config.run import RunConfig
from frcnn.config.section import PathText, key_types, parse, to_flat
from frcnn.errors import UserError

TYPES = key_types(RunConfig) | {"runs": tuple[PathText, ...], "classes": list[str] | None}
TYPES["threshold"] = float | dict[str, float]


def value(word):
    [run] = read_overrides([word], TYPES, multirun=False)
    [result] = run.values()
    return result


@pytest.mark.parametrize(
    "path",
    [
        *"a,b a=b a(1) [a] it's #1 a&b größe 数据 2024_01 1e3 true ${x} ${ C:\\data a~ *".split(),
        "a b",
    ],
)
def test_a_path_arrives_as_typed_and_is_never_swept(path):
    assert read_overrides([f"data.root={path}"], TYPES, multirun=True) == [{"data.root": path}]


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_characters="\0")))
def test_any_absolute_path_arrives_as_typed(name):
    assert value(f"output=/{name}") == f"/{name}"


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("data.root=~/pictures", os.path.expanduser("~/pictures")),
        ("data.root='a b,c'", "a b,c"),
        ("data.root=null", None),
        ("data.train=2017", "2017"),
        ("data.train=010", "010"),
        ("data.train=train+val", "train+val"),
        ("data.train='a,b'", "a,b"),
        ("data.val=null", None),
        ("device=cuda:1", "cuda:1"),
        ("model.neck.kind=none", "none"),
        ("optim.lr=1e-4", 0.0001),
        ("+optim.lr=.5", 0.5),
        ("++seed=3", 3),
        ("compile=True", True),
        ("optim.clip_norm=null", None),
        ("model.rpn.border_margin=-1", -1),
        ("model.anchors.sizes=[[32, 64],[128]]", [[32, 64], [128]]),
        ("runs=[my run, 2024_01,a=b,${x},größe]", ["my run", "2024_01", "a=b", "${x}", "größe"]),
        ("runs=[~/a,'b,c']", [os.path.expanduser("~/a"), "b,c"]),
        ("runs=one", ["one"]),
        ("classes=[no,010,null,[red],it's,=1+1]", ["no", "010", "null", "[red]", "it's", "=1+1"]),
        ("classes=[]", []),
        ("threshold=0.3", 0.3),
        ("threshold={größe:.3, red car: 1e-1,010:1}", {"größe": 0.3, "red car": 0.1, "010": 1}),
        ("threshold={'a,b':0.5,x:y:0.25}", {"a,b": 0.5, "x:y": 0.25}),
    ],
)
def test_a_value_is_read_by_its_keys_type(word, expected):
    assert value(word) == expected
    assert type(value(word)) is type(expected)


def test_a_comma_inside_a_listed_path_that_exists_does_not_split_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=1,seed=2").mkdir()
    assert value("runs=[lr=1,seed=2,other]") == ["lr=1,seed=2", "other"]


def test_every_default_can_be_typed_as_help_shows_it():
    from frcnn.cli.arguments import key_listing

    lines = key_listing(to_flat(RunConfig()), TYPES).splitlines()[1:]
    [run] = read_overrides([line.split()[0] for line in lines], TYPES, multirun=False)
    assert parse(RunConfig, run) == RunConfig()


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("optim.lr=1e-4,3e-4", [1e-4, 3e-4]),
        ("threshold={a:1,b:0},{a:0}", [{"a": 1, "b": 0}, {"a": 0}]),
        ("seed=range(1,4)", [1, 2, 3]),
        ("model.rpn.matcher=choice(max_iou,greedy)", ["max_iou", "greedy"]),
        ("data.train=2017,010", ["2017", "010"]),
        ("optim.clip_norm=null,1", [None, 1]),
        ("model.anchors.ratios=[1],[0.5,2]", [[1], [0.5, 2]]),
    ],
)
def test_sweeps(word, expected):
    key = word.partition("=")[0]
    assert read_overrides([word], TYPES, multirun=True) == [{key: each} for each in expected]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("+lrr=1", "Did you mean optim.lr?"),
        ("epochs=1", "Did you mean train.epochs?"),
        ("hydra.run.dir=x", "Did you mean output?"),
        ("optim.lr=1,2", "Add -m"),
        ("optim.lr=[1", "Cannot read optim.lr=[1"),
        ("optim.name=adam", "Choose from adamw, muon, sgd"),
        ("threshold={a,b:1}", "Cannot read threshold"),
        ("optim.lr", "Expected key=value"),
    ],
)
def test_a_mistake_names_its_remedy(word, message):
    with pytest.raises(UserError) as error:
        value(word)
    assert message in str(error.value)


@pytest.mark.parametrize("sweep", ["range(0)", "range(1000000000000)"])
def test_an_empty_or_endless_sweep_is_refused(sweep):
    with pytest.raises(UserError, match="sweep"):
        read_overrides([f"seed={sweep}"], TYPES, multirun=True)
