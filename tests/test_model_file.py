import json

import pytest
import safetensors
import safetensors.torch
import torch
from torch.testing import assert_close

from frcnn.cli.main import main
from frcnn.errors import UserError
from frcnn.model_file import ModelCard, StoredModel, describe, read_model, write_model
from frcnn.models.norms import Norm
from tests.models.cases import batch_of, detector_of
from tests.tiny_models import CLASSES, write_tiny_model

WEIGHT = "rpn.logits.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "good.safetensors")


def metadata_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def rewritten(path, folder, metadata=None, weights=None):
    """A copy with some entries replaced, or left out where they are None."""
    parts = (
        {name: value for name, value in (old | (new or {})).items() if value is not None}
        for old, new in (
            (safetensors.torch.load_file(path), weights),
            (metadata_of(path), metadata),
        )
    )
    (folder / "bad.safetensors").write_bytes(safetensors.torch.save(*parts))
    return folder / "bad.safetensors"


def test_the_metadata_is_plain_json(saved):
    fields = {name: json.loads(text) for name, text in metadata_of(saved).items()}
    assert fields["format_version"] == 1
    assert (fields["classes"], fields["class_ids"]) == (list(CLASSES), [3, 7, 9])
    assert len(fields["model"]["input"]["mean"]) == 3


@pytest.mark.parametrize("norm", ["frozen", "live", "sync", "group"])
def test_norms_and_their_eps_survive_a_reload(norm, tmp_path):
    settings = {"backbone.norm": norm, "neck.norm": norm, "roi.norm": norm, "roi.convs": 1}
    detector, images = detector_of(settings | {"backbone.norm_eps": 0.1}, CLASSES), batch_of()[0]
    detector.train()(images)  # moves the running statistics
    card = ModelCard(describe(detector), CLASSES, (0, "b", 2**40))
    write_model(tmp_path / "model", StoredModel(card, detector.state_dict()))
    stored = read_model(tmp_path / "model")
    assert stored.card == card
    models = stored.build(), detector.eval()
    ours, theirs = ([(m.kind, m.eps) for m in d.modules() if isinstance(m, Norm)] for d in models)
    assert ours == theirs and (norm, 0.1) in ours
    assert_close(*(model(images) for model in models), rtol=0, atol=0)


@pytest.mark.parametrize("kept", [0, 4, 8, 500, 100_000, -1])
def test_a_truncated_file(saved, tmp_path, kept):
    (tmp_path / "cut.safetensors").write_bytes(saved.read_bytes()[:kept])
    with pytest.raises(UserError, match="cut.safetensors is damaged, cut short"):
        read_model(tmp_path / "cut.safetensors")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"format_version": "2"}, "format version 2.*Install a newer frcnn"),
        ({"format_version": None}, "not an frcnn model file"),
        ({"model": "{"}, "damaged metadata"),
        ({"model": None}, "damaged metadata"),
        ({"model": '{"_target_": "os.system"}'}, "unknown field `_target_`"),
        ({"model": '{"backbone": {"name": "hf-hub:a/b"}}'}, "not a timm name"),
        ({"model": '{"backbone": {"name": "${oc.env:HOME}"}}'}, r"=\$\{oc.env:HOME\} is not"),
        ({"model": '{"roi": {"width": 1000000000}}'}, "damaged metadata"),
        ({"model": "{}"}, "do not fit the model that it describes"),
        ({"classes": '["a"]'}, "equally long"),
        ({"classes": '["a", "b", "a"]'}, "same name"),
    ],
)
def test_bad_metadata_is_named(saved, tmp_path, metadata, message):
    with pytest.raises(UserError, match=f"bad.safetensors.*{message}"):
        read_model(rewritten(saved, tmp_path, metadata)).build()


@pytest.mark.parametrize(
    "weights",
    [
        {WEIGHT: None},
        {WEIGHT: torch.zeros(2)},
        {WEIGHT: torch.full((3, 16, 1, 1), torch.nan)},
        {WEIGHT: torch.zeros(3, 16, 1, 1, dtype=torch.bool)},
        {f"module.{WEIGHT}": torch.zeros(2)},
    ],
)
def test_a_bad_tensor_is_named(saved, tmp_path, weights):
    with pytest.raises(UserError, match=f"bad.safetensors.*{WEIGHT}"):
        read_model(rewritten(saved, tmp_path, weights=weights)).build()


def test_overrides_may_change_behaviour_but_not_shapes(saved):
    assert read_model(saved).build({"test.nms": "soft"}).config.test.nms == "soft"
    with pytest.raises(UserError, match=r"these model.\* keys describe"):
        read_model(saved).build({"roi.width": 64})


@pytest.mark.parametrize("name", ["absent.safetensors", "."])
def test_a_command_ends_with_a_message(tmp_path, name, capsys):
    words = [f"checkpoint={tmp_path / name}", f"source={tmp_path}", f"output={tmp_path}/out"]
    (tmp_path / "a.jpg").touch()
    assert main(["predict", *words]) == 1
    assert "Give the path of a model file" in " ".join(capsys.readouterr().err.split())
