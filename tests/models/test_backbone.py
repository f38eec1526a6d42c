"""Backbones from timm, and their normalisation layers."""

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

from frcnn.config.model import BackboneConfig, RoiConfig
from frcnn.errors import UserError
from frcnn.models import box_head
from frcnn.models.backbone import Backbone
from frcnn.models.norms import Norm


def backbone_of(name, **settings):
    return Backbone(BackboneConfig(name, **settings), False, (64, 96))


def with_statistics(network):
    for name, values in network.state_dict().items():
        if name.endswith(("running_mean", "running_var", "weight")) and values.dim() == 1:
            values.uniform_(0.5, 1.0)
    return network.eval()


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_efficientnet", "test_convnext", "resnetv2_18", "test_mambaout"]
)
@torch.no_grad()
def test_maps_equal_timms_own(name):
    torch.manual_seed(0)
    original = with_statistics(timm.create_model(name, features_only=True))
    backbone = backbone_of(name).eval()
    assert not backbone.body.load_state_dict(original.state_dict(), strict=False).missing_keys
    pictures = torch.randn(1, 3, 64, 96)
    levels = zip(backbone(pictures), original(pictures)[-4:], (4, 8, 16, 32), strict=True)
    for channels, (found, expected, stride) in zip(backbone.channels, levels, strict=True):
        assert found.shape == (1, channels, 64 // stride, 96 // stride)
        expected = expected.permute(0, 3, 1, 2) if name == "test_mambaout" else expected
        assert_close(found, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())


@torch.no_grad()
def test_a_transformer_trained_at_one_size_takes_others():
    maps = backbone_of("swin_tiny_patch4_window7_224")(torch.zeros(1, 3, 32, 128))
    assert [level.shape[1:] for level in maps] == [(96 << n, 8 >> n, 32 >> n) for n in range(4)]


@pytest.mark.parametrize(
    ("name", "stride", "first_to_learn"),
    [
        ("resnet18", 0, "conv1.weight"),
        ("resnet18", 4, "layer2.0.conv1.weight"),
        ("resnet18", 32, None),
        ("vgg16", 2, "features_10.weight"),  # conv3_1
        ("test_convnext", 4, "stages_1.downsample.0.weight"),
    ],
)
def test_frozen_stages(name, stride, first_to_learn):
    with torch.device("meta"):
        body = backbone_of(name, frozen_stride=stride, norm="live").body
    learning = [key for key, weight in body.named_parameters() if weight.requires_grad]
    assert next(iter(learning), None) == first_to_learn
    assert learning == [key for key, _ in body.named_parameters()][-len(learning) or 10**6 :]


def test_frozen_norms_are_folded_and_never_change():
    backbone = backbone_of("test_resnet").train()
    assert all(layer.folded for layer in backbone.modules() if isinstance(layer, Norm))
    before = {name: values.clone() for name, values in backbone.state_dict().items()}
    backbone(torch.randn(2, 3, 64, 64))
    assert_close(dict(backbone.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", ["live", "sync"])
def test_batch_norm_equals_torchs_on_the_valid_rows(kind, masked):
    torch.manual_seed(0)
    features = (2 * torch.randn(6, 4, 3, 3, dtype=torch.float64) + 1).requires_grad_()
    valid = torch.arange(6) < (4 if masked else 6)
    ours, theirs = Norm(kind, 4).double(), nn.BatchNorm2d(4).double()
    ours.valid_rows = valid if masked else None
    outputs = ours(features)[valid], theirs(features[valid])
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(part.sin().sum(), features) for part in outputs))
    assert_close(ours.eval()(features), theirs.eval()(features))


def test_group_norm_equals_torchs():
    features = torch.randn(2, 256, 3, 3)
    assert_close(Norm("group", 256)(features), nn.GroupNorm(32, 256)(features))


@torch.no_grad()
def test_the_c4_head_is_the_networks_own_last_stage(monkeypatch):
    original = with_statistics(timm.create_model("test_resnet"))
    channels = original.feature_info[-2]["num_chs"]
    pooled = torch.randn(3, channels, 14, 14)
    expected = original.forward_head(original.layer4(pooled), pre_logits=True)
    monkeypatch.setattr(box_head, "create_network", lambda name, pretrained: original)
    head = box_head.BoxHead(RoiConfig(head="backbone"), BackboneConfig(), channels, 2, True)
    assert_close(head.trunk(pooled, None), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet_50", "Did you mean resnet50"),
        ("hf-hub:timm/resnet18.a1_in1k", "not a timm name"),
        ("local-dir:weights", "not a timm name"),
        ("resnet18.no_such_tag", "Cannot build"),
        ("test_vit", "has maps at strides"),
    ],
)
def test_unusable_names_are_refused(name, message):
    with pytest.raises(UserError, match=message):
        backbone_of(name)
