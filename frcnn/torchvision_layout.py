"""How a torchvision Faster R-CNN's state dict maps onto our weights and settings."""

import re
from collections.abc import Mapping

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from frcnn.config.section import Tree
from frcnn.models.backbone import TORCHVISION_MOBILENET

CLASS_LAYER = "roi_heads.box_predictor.cls_score.weight"
_HEAD = "roi_heads.heads.0"
_OTHER_HEADS = ("roi_heads.mask_", "roi_heads.keypoint_")
_NECK_PARTS = {"inner": "laterals", "layer": "outputs"}
_BLOCK_PARTS = {None: "conv", "0": "conv", "1": "norm"}  # releases before 0.13 had no number

# Blocks in layer3, and the shape of the first block's second convolution.
_RESNETS = {
    (2, 64, 64): "resnet18",
    (6, 64, 64): "resnet50",
    (23, 64, 64): "resnet101",
    (36, 64, 64): "resnet152",
    (6, 128, 4): "resnext50_32x4d",
    (23, 256, 8): "resnext101_32x8d",
    (23, 256, 4): "resnext101_64x4d",
    (6, 128, 128): "wide_resnet50_2",
    (23, 128, 128): "wide_resnet101_2",
}
_COMMON_SETTINGS = {
    "input.mean": IMAGENET_DEFAULT_MEAN,
    "input.std": IMAGENET_DEFAULT_STD,
    "backbone.pretrained": False,
    "backbone.norm_eps": 1e-5,
    "anchors.grid": "torchvision",
    "rpn.train_top_n": 2000,
    "roi.aligned": False,
}
_MOBILENET_SETTINGS = {
    "backbone.name": TORCHVISION_MOBILENET,
    "backbone.strides": (32, 32),
    "backbone.frozen_stride": 8,
    "anchors.sizes": ((32, 64, 128, 256, 512),) * 3,
    "rpn.min_score": 0.05,
}


def is_mobilenet(state: Mapping[str, Tensor]) -> bool:
    return "backbone.body.0.0.weight" in state


def our_name(name: str, state: Mapping[str, Tensor]) -> str:
    """What we call the tensor that torchvision calls `name`."""
    if found := re.fullmatch(
        r"backbone\.fpn\.(inner|layer)_blocks\.(\d+)\.(?:([01])\.)?(.*)", name
    ):
        kind, level, part, leaf = found.groups()
        return f"neck.{_NECK_PARTS[kind]}.{level}.{_BLOCK_PARTS[part]}.{leaf}"
    if found := re.fullmatch(r"roi_heads\.box_head\.(\d+)\.([01])\.(.*)", name):
        number, part, leaf = found.groups()
        return f"{_HEAD}.trunk.convs.{number}.{_BLOCK_PARTS[part]}.{leaf}"
    if found := re.fullmatch(r"roi_heads\.box_head\.(\d+)\.(.*)", name):
        # The convolutions and a Flatten come first, and a ReLU after each linear layer.
        number = (int(found[1]) - _count(state, r"roi_heads\.box_head\.\d+\.0\.weight")) // 2
        return f"{_HEAD}.trunk.layers.{number}.{found[2]}"
    for theirs, ours in (
        (r"backbone\.body\.(\d+)\.", r"backbone.body.features_\1."),
        (r"rpn\.head\.conv\.(\d+)\.0\.", r"rpn.convs.\1."),
        (r"rpn\.head\.conv\.", "rpn.convs.0."),
        (r"rpn\.head\.cls_logits\.", "rpn.logits."),
        (r"rpn\.head\.bbox_pred\.", "rpn.deltas."),
        (r"roi_heads\.box_head\.fc6\.", f"{_HEAD}.trunk.layers.0."),
        (r"roi_heads\.box_head\.fc7\.", f"{_HEAD}.trunk.layers.1."),
        (r"roi_heads\.box_predictor\.cls_score\.", f"{_HEAD}.logits."),
        (r"roi_heads\.box_predictor\.bbox_pred\.", f"{_HEAD}.deltas."),
    ):
        name = re.sub(f"^{theirs}", ours, name)
    return name


def our_weights(state: Mapping[str, Tensor], channels: int) -> dict[str, Tensor]:
    """Weights (or their gradients) under our names and in our order."""
    weights = {}
    for theirs, tensor in state.items():
        if theirs.endswith("num_batches_tracked") or theirs.startswith(_OTHER_HEADS):
            continue
        name = our_name(theirs, state)
        if name.startswith(f"{_HEAD}.deltas."):
            tensor = tensor[4:]  # the background has no box
        elif name == f"{_HEAD}.trunk.layers.0.weight":
            tensor = tensor.unflatten(1, (channels, -1)).transpose(1, 2).flatten(1)
        weights[name] = tensor.detach().clone()
    return weights


def pyramid_channels(state: Mapping[str, Tensor]) -> int:
    return state["rpn.head.cls_logits.weight"].shape[1]


def inferred_settings(state: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> Tree:
    """The keys under `model` that shapes tell. A KeyError means that it is another network."""

    def norm(prefix: str) -> str:
        # Only nn.BatchNorm2d counts its batches; torchvision's frozen layer does not.
        names = [name for name in state if name.startswith(prefix)]
        if any(name.endswith("num_batches_tracked") for name in names):
            return "live"
        if any(name.endswith("running_mean") for name in names):
            return "frozen"
        scales = (state[name].dim() == 1 for name in names if name.endswith("weight"))
        return "group" if any(scales) else "none"

    channels = pyramid_channels(state)
    width, inputs = weights[f"{_HEAD}.trunk.layers.0.weight"].shape
    return {
        **_COMMON_SETTINGS,
        **(_MOBILENET_SETTINGS if is_mobilenet(state) else _resnet_settings(weights)),
        "backbone.norm": norm("backbone.body."),
        "neck.channels": channels,
        "neck.norm": norm("backbone.fpn."),
        "rpn.convs": _count(weights, r"rpn\.convs\.\d+\.weight"),
        "roi.pool_size": round((inputs / channels) ** 0.5),
        "roi.convs": _count(weights, r".*\.trunk\.convs\.\d+\.conv\.weight"),
        "roi.norm": norm("roi_heads.box_head."),
        "roi.layers": _count(weights, r".*\.trunk\.layers\.\d+\.weight"),
        "roi.width": width,
    }


def _resnet_settings(weights: Mapping[str, Tensor]) -> Tree:
    blocks = _count(weights, r"backbone\.body\.layer3\.\d+\.conv1\.weight")
    outputs, inputs = weights["backbone.body.layer1.0.conv2.weight"].shape[:2]
    name = _RESNETS[blocks, outputs, inputs]
    has_bottlenecks = "backbone.body.layer1.0.conv3.weight" in weights
    channels_per_stride = 64 if has_bottlenecks else 16
    levels = _count(weights, r"neck\.laterals\.\d+\.conv\.weight")
    tapped = (weights[f"neck.laterals.{level}.conv.weight"].shape[1] for level in range(levels))
    return {
        "backbone.name": "resnet34" if blocks == 6 and not has_bottlenecks else name,
        "backbone.strides": tuple(channels // channels_per_stride for channels in tapped),
    }


def _count(names: Mapping[str, Tensor], pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in names)
