import argparse
import hashlib
import pathlib
import re

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image
from torch.testing import assert_close
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from frcnn import torchvision_layout, torchvision_models
from frcnn.cli.main import main
from frcnn.config.model import InputConfig
from frcnn.errors import UserError
from frcnn.model_file import read_model
from frcnn.ops.resize import resize, stack_on_canvas
from frcnn.torchvision_models import ARCHITECTURES, convert_file, convert_state_dict, open_model
from tests.models.cases import batch_of
from tests.reference.torchvision_oracles import (
    calibrate,
    float_pictures,
    narrow_faster_rcnn,
    without_resizing,
)

MOBILENET_320 = "fasterrcnn_mobilenet_v3_large_320_fpn"


def random_model(name, **options):
    torch.manual_seed(0)
    return torchvision.models.get_model(name, weights=None, weights_backbone=None, **options)


@torch.no_grad()
def assert_same_detections(oracle, detector, images):
    expected, found = oracle(float_pictures(images))[0], detector(images)
    boxes, scores, labels = (part[found.valid] for part in found[:3])
    assert len(scores) == len(expected["scores"]) >= 10
    assert scores.std() > 0.02
    # Nearly equal scores may swap places.
    distances = (expected["boxes"][:, None] - boxes).abs().amax(2)
    nearest = (distances + (expected["labels"][:, None] != labels + 1)).argmin(1)
    assert_close(labels[nearest] + 1, expected["labels"])
    assert_close(boxes[nearest], expected["boxes"], rtol=0, atol=0.01)
    assert_close(scores[nearest], expected["scores"], rtol=0, atol=1e-4)


@pytest.fixture(scope="module", params=["generated", "photographs"])
def batches(request):
    """A wide, a tall and a very wide picture, each a batch of its own."""
    if request.param == "generated":
        return [batch_of([size])[0] for size in ((150, 200), (213, 130), (96, 288))]
    paths = sorted(request.getfixturevalue("real_data").glob("coco50/val2017/*.jpg"))
    pictures = [torch.from_numpy(np.array(Image.open(path).convert("RGB"))) for path in paths]
    pictures.sort(key=lambda picture: picture.shape[0] / picture.shape[1])
    config, found = InputConfig(short_side=160), []
    for picture in (pictures[len(pictures) // 2], pictures[-1], pictures[0]):
        size = config.resized(*picture.shape[:2])
        found.append(stack_on_canvas([resize(picture, size)], config.canvas(*size)))
    return found


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_model_gives_torchvisions_detections(name, batches):
    oracle = without_resizing(random_model(name, rpn_post_nms_top_n_test=30))
    calibrate(oracle, float_pictures(batches[0]))
    detector = convert_state_dict(oracle.state_dict(), None, name, {"rpn.test_top_n": 30}).build()
    for images in batches:
        assert_same_detections(oracle, detector, images)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_settings_that_weights_do_not_record(name, shapes_only):
    with torch.device("meta"):
        oracle = random_model(name)
    config = convert_state_dict(oracle.state_dict(), None, name).card.model
    rpn, theirs = config.rpn, oracle.rpn
    assert (config.input.short_side,) == oracle.transform.min_size
    assert config.input.long_side == oracle.transform.max_size
    assert {"training": rpn.train_pre_nms, "testing": rpn.test_pre_nms} == theirs._pre_nms_top_n
    assert {"training": rpn.train_top_n, "testing": rpn.test_top_n} == theirs._post_nms_top_n
    assert (rpn.min_score, rpn.min_size) == (theirs.score_thresh, theirs.min_size)


@pytest.fixture
def shapes_only(monkeypatch):
    """Lets weights on the meta device through."""
    monkeypatch.setattr(torchvision_models, "check_finite", lambda model: None)


@pytest.mark.parametrize("resnet", ["resnet34", *torchvision_layout._RESNETS.values()])
def test_the_backbone_is_inferred(resnet, shapes_only):
    with torch.device("meta"):
        state = narrow_faster_rcnn(resnet).state_dict()
    config = convert_state_dict(state).card.model
    assert (config.backbone.name, config.backbone.norm) == (resnet, "frozen")


def test_a_resnext_with_fewer_levels_and_its_own_anchors():
    torch.manual_seed(0)
    sizes = ((24, 40), (64, 80), (128, 160), (200, 256))
    backbone = resnet_fpn_backbone(
        backbone_name="resnext50_32x4d", weights=None, returned_layers=[2, 3, 4]
    )
    oracle = torchvision.models.detection.FasterRCNN(
        backbone,
        4,
        rpn_anchor_generator=AnchorGenerator(sizes, ((0.5, 2.0),) * 4),
        rpn_post_nms_top_n_test=30,
    )
    images = batch_of([(150, 200)])[0]
    state = calibrate(without_resizing(oracle), float_pictures(images)).state_dict()
    with pytest.raises(UserError, match="4 anchors a cell.*model.anchors.sizes"):
        convert_state_dict(state)
    settings = {"anchors.sizes": sizes, "anchors.ratios": (0.5, 2), "rpn.test_top_n": 30}
    assert_same_detections(oracle, convert_state_dict(state, overrides=settings).build(), images)


@pytest.fixture(scope="module")
def state():
    return narrow_faster_rcnn(outputs=3).state_dict()


@pytest.fixture(scope="module")
def mobilenet():
    return random_model(MOBILENET_320).state_dict()


def old_spelling(name):
    name = re.sub(r"(_blocks\.\d)\.0\.", r"\1.", name)
    return name.replace("rpn.head.conv.0.0.", "rpn.head.conv.")


def reference_checkpoint(state, model="fasterrcnn_resnet50_fpn"):
    optimiser = torch.optim.SGD([torch.zeros(1)], 0.1)
    return {
        "optimizer": optimiser.state_dict(),
        "model": state,
        "lr_scheduler": torch.optim.lr_scheduler.MultiStepLR(optimiser, [16, 22]).state_dict(),
        "args": argparse.Namespace(model=model, lr_steps=[16, 22]),
        "epoch": 25,
    }


@pytest.mark.parametrize(
    "form",
    [
        reference_checkpoint,
        lambda state: {old_spelling(name): value for name, value in state.items()},
        lambda state: {f"module.{name}": value for name, value in state.items()},
        lambda state: {"state_dict": {f"model._orig_mod.{k}": v for k, v in state.items()}},
        lambda state: state | {"roi_heads.mask_predictor.conv5_mask.bias": torch.zeros(3)},
    ],
)
def test_all_forms_of_a_state_dict_give_one_model(form, state, tmp_path):
    torch.save(form(state), tmp_path / "saved.pth")
    found, expected = convert_file(tmp_path / "saved.pth"), convert_state_dict(state)
    assert found.card == expected.card
    assert_close(found.weights, expected.weights, rtol=0, atol=0)


def test_the_command_writes_a_model_file_and_never_overwrites_it(state, tmp_path, capsys):
    safetensors.torch.save_file(dict(state), tmp_path / "saved.safetensors")
    command = ["convert", f"weights={tmp_path}/saved.safetensors", f"output={tmp_path}/new"]
    assert main([*command, "classes=[no,010]", "model.input.short_side=512"]) == 0
    card = read_model(tmp_path / "new" / "model.safetensors").card
    assert (card.classes, card.class_ids) == (("no", "010"), (1, 2))
    assert card.model.input.short_side == 512
    assert main(command) == 1
    assert "exists," in capsys.readouterr().err


def test_class_names(state):
    assert convert_state_dict(state).card.classes == ("1", "2")
    assert convert_state_dict(state, ["__background__", "a", "b"]).card.classes == ("a", "b")
    with pytest.raises(UserError, match="3 names, but .* 2 classes"):
        convert_state_dict(state, ["a", "b", "c"])


def test_mobilenets_must_be_told_apart(mobilenet, tmp_path):
    with pytest.raises(UserError, match=f"architecture={MOBILENET_320}"):
        convert_state_dict(mobilenet)
    torch.save(reference_checkpoint(mobilenet, MOBILENET_320), tmp_path / "model_25.pth")
    assert convert_file(tmp_path / "model_25.pth").card.model.input.short_side == 320


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Where torchvision keeps v1's COCO weights. Downloads fail."""

    def offline(*args, **options):
        raise OSError("no route to host")

    monkeypatch.setattr(torch.hub, "_hub_dir", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    (tmp_path / "checkpoints").mkdir()
    return tmp_path / "checkpoints" / "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth"


def test_a_named_model_comes_from_torchvisions_cache(cached):
    torch.save(narrow_faster_rcnn(outputs=91).state_dict(), cached)
    card = open_model("torchvision:fasterrcnn_resnet50_fpn").card
    names = dict(zip(card.class_ids, card.classes, strict=True))
    assert (names[1], names[12], names[13], names[90]) == (
        "person",
        "N/A 12",
        "stop sign",
        "toothbrush",
    )
    assert card.model.backbone.norm_eps == 0
    assert convert_file(cached).card.model.backbone.norm_eps == 1e-5  # not the published file


def test_a_published_file_is_known_by_its_checksum(state, tmp_path, monkeypatch):
    torch.save(state, tmp_path / "renamed.pth")
    checksum = hashlib.sha256((tmp_path / "renamed.pth").read_bytes()).hexdigest()
    weights = torchvision.models.detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1
    monkeypatch.setattr(weights.value, "url", f"coco-{checksum[:8]}.pth")
    assert convert_file(tmp_path / "renamed.pth").card.model.backbone.norm_eps == 0


def test_a_named_model_that_cannot_be_had(cached):
    with pytest.raises(UserError, match="Choose from torchvision:fasterrcnn_resnet50_fpn,"):
        open_model("torchvision:resnet50")
    with pytest.raises(UserError, match=f"no route to host\n.*save it as {cached}"):
        open_model("torchvision:fasterrcnn_resnet50_fpn")


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return pathlib.Path.touch, (self.marker,)


def test_code_in_a_weights_file_is_not_run(cached, tmp_path):
    torch.save({"model": Payload(tmp_path / "ran")}, cached)
    with pytest.raises(UserError, match="Nothing was run"):
        convert_file(cached)
    with pytest.raises(UserError, match="is damaged. Delete it"):
        open_model("torchvision:fasterrcnn_resnet50_fpn")
    with pytest.raises(UserError, match="frcnn convert"):
        open_model(cached)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 1, 100, 100_000, -30])
def test_a_truncated_state_dict(kept, tmp_path):
    path = tmp_path / "cut.pth"
    torch.save({"weight": torch.ones(100_000)}, path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UserError, match="cut.pth is damaged"):
        convert_file(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: [1, 2], "not a torchvision Faster R-CNN"),
        (lambda state: {"fc.weight": torch.ones(2)}, "not a torchvision Faster R-CNN"),
        (lambda state: {k: v for k, v in state.items() if "body" not in k}, "not on one of"),
        (lambda state: state | {"rpn.head.cls_logits.weight": torch.ones(())}, "not on one of"),
        (lambda state: state | {"backbone.fpn.extra_blocks.p6.bias": torch.ones(2)}, "p6.bias"),
        (lambda state: state | {"backbone.body.bn1.bias": torch.zeros(64) / 0}, "not finite"),
    ],
)
def test_other_networks_and_broken_weights_are_refused(change, message, state):
    with pytest.raises(UserError, match=message):
        convert_state_dict(change(state))
