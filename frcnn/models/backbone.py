"""ImageNet networks from timm, as a source of feature maps."""

import difflib
from contextlib import suppress
from typing import Any

import timm
import torch
import torchvision
from timm.layers import Format
from timm.models import FeatureListNet
from torch import Tensor, nn

from frcnn.config.model import BackboneConfig
from frcnn.errors import UserError
from frcnn.models.adaptation import adapt_layers

# torchvision's MobileNet detectors tap two maps of stride 32, one of which timm does not offer.
TORCHVISION_MOBILENET = "torchvision/mobilenet_v3_large"
_MOBILENET_TAPS = [(1, 2, 16), (3, 4, 24), (6, 8, 40), (12, 16, 112), (13, 32, 160), (16, 32, 960)]
_ANY_SIZE_OPTIONS: list[dict[str, Any]] = [{"dynamic_img_size": True}, {"strict_img_size": False}]


class Backbone(nn.Module):
    """Normalised pictures in, one channels-last map [B, C, H, W] for each stride out.

    It is tried once on a small `canvas`, so that a network of fixed size is refused at the start.
    """

    def __init__(self, config: BackboneConfig, pretrained: bool, canvas: tuple[int, int]) -> None:
        super().__init__()
        taps = _taps(config.name)
        chosen = _choose_taps(taps, config)
        self.channels = [taps[index]["num_chs"] for index in chosen]
        self.body = _feature_network(config.name, pretrained, chosen)
        self.channels_at_end = getattr(self.body, "output_fmt", None) == Format.NHWC
        trained_with = getattr(self.body, "pretrained_cfg", {})
        self.mean = trained_with.get("mean", timm.data.IMAGENET_DEFAULT_MEAN)
        self.std = trained_with.get("std", timm.data.IMAGENET_DEFAULT_STD)

        frozen = [tap["module"] for tap in taps if tap["reduction"] <= config.frozen_stride]
        if config.frozen_stride >= config.strides[-1]:
            self.body.requires_grad_(False)
        elif frozen:
            _freeze_through(self.body, frozen[-1])
        try:
            adapt_layers(self.body, config, (3, *canvas))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(
                f"model.backbone.name={config.name} cannot take a picture of {canvas[0]} × "
                f"{canvas[1]}: {_first_line(error)}\nChoose a network for pictures of any size, or "
                "set model.input.canvas_multiple to a size that its windows divide."
            ) from error

    def forward(self, pictures: Tensor) -> list[Tensor]:
        maps = self.body(pictures)
        if self.channels_at_end:
            maps = [level.permute(0, 3, 1, 2) for level in maps]
        return [level.contiguous(memory_format=torch.channels_last) for level in maps]


def create_network(name: str, pretrained: bool, **options: Any) -> Any:
    """A timm network by its registry name. Hub and folder sources could bring code or config."""
    if ":" in name or "/" in name or not timm.is_model(name):
        nearest = difflib.get_close_matches(name.partition(".")[0], timm.list_models(), 1, 0)
        raise UserError(
            f"model.backbone.name={name} is not a timm name. Did you mean {nearest[0]}?"
        )
    try:
        trained_with = timm.models.get_pretrained_cfg(name)
        if trained_with is not None and trained_with.fixed_input_size:
            for any_size in _ANY_SIZE_OPTIONS:
                with suppress(TypeError):  # not this family's word for it
                    return timm.create_model(name, pretrained=pretrained, **options, **any_size)
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # timm and the hub client raise many unrelated types
        remedy = (
            "Its weights come from huggingface.co; model.backbone.pretrained=false does without."
            if pretrained
            else "Choose a network that gives feature maps for pictures of any size."
        )
        raise UserError(
            f"Cannot build model.backbone.name={name}: {_first_line(error)}\n{remedy}"
        ) from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _taps(name: str) -> list[dict[str, Any]]:
    """Where the network offers maps: their module, stride ("reduction") and channels."""
    if name == TORCHVISION_MOBILENET:
        return [
            {"module": f"features.{block}", "reduction": stride, "num_chs": channels}
            for block, stride, channels in _MOBILENET_TAPS
        ]
    with torch.device("meta"):
        return list(create_network(name, False, features_only=True).feature_info.info)


def _choose_taps(taps: list[dict[str, Any]], config: BackboneConfig) -> list[int]:
    """The deepest tap of each stride; a stride given twice takes the two deepest."""
    chosen: list[int] = []
    for stride in dict.fromkeys(config.strides):
        offered = [index for index, tap in enumerate(taps) if tap["reduction"] == stride]
        chosen += offered[-config.strides.count(stride) :]
    if len(chosen) != len(config.strides):
        raise UserError(
            f"model.backbone.strides={list(config.strides)}, but {config.name} has maps at "
            f"strides {[tap['reduction'] for tap in taps]}."
        )
    return chosen


def _feature_network(name: str, pretrained: bool, taps: list[int]) -> nn.Module:
    if name != TORCHVISION_MOBILENET:
        return create_network(name, pretrained, features_only=True, out_indices=taps)
    network = torchvision.models.mobilenet_v3_large(weights="DEFAULT" if pretrained else None)
    network.feature_info = _taps(name)
    return FeatureListNet(network, out_indices=tuple(taps), flatten_sequential=True)


def _freeze_through(network: nn.Module, last: str) -> None:
    """Freeze all up to the end of module `last`. No graph is then kept for those stages."""
    prefix = last.replace(".", "_") + "_"  # timm flattens "stages.0" to "stages_0"
    modules = dict(network.named_modules())
    names = (name.removeprefix("model.").removeprefix("body.") for name in modules)  # its wrappers
    within = [
        n for n, name in enumerate(names, 1) if f"{name}_".replace(".", "_").startswith(prefix)
    ]
    # A few families, such as HRNet, name no module for a map. Nothing is frozen there.
    for module in list(modules.values())[: max(within, default=0)]:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
