"""torchvision's Faster R-CNN models as stored models."""

import argparse
import hashlib
import pickle
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torchvision
from torch import Tensor

from frcnn import torchvision_layout as layout
from frcnn.config.model import ModelConfig
from frcnn.config.section import Tree, parse
from frcnn.errors import UserError
from frcnn.model_file import ModelCard, StoredModel, check_finite, read_model

PREFIX = "torchvision:"
# What sets each published model apart, and is not in its state dict.
ARCHITECTURES: dict[str, Tree] = {
    "fasterrcnn_resnet50_fpn": {},
    "fasterrcnn_resnet50_fpn_v2": {},
    "fasterrcnn_mobilenet_v3_large_fpn": {},
    "fasterrcnn_mobilenet_v3_large_320_fpn": {
        "input.short_side": 320,
        "input.long_side": 640,
        "rpn.test_pre_nms": 150,
        "rpn.test_top_n": 150,
    },
}
_COCO_WEIGHTS_SETTINGS = {"fasterrcnn_resnet50_fpn": {"backbone.norm_eps": 0.0}}
_BACKGROUND_NAMES = ("background", "bg")


def open_model(source: str | Path) -> StoredModel:
    """A model file, or `torchvision:NAME` for one of torchvision's COCO models."""
    source = str(source)
    if not source.startswith(PREFIX):
        return read_model(source)
    name = source.removeprefix(PREFIX)
    if name not in ARCHITECTURES:
        choices = ", ".join(PREFIX + known for known in ARCHITECTURES)
        raise UserError(f"{source} is not known. Choose from {choices}.")
    weights = _coco_weights(name)
    try:
        state = weights.get_state_dict(check_hash=True, map_location="cpu", weights_only=True)
    except Exception as error:  # the network, the disk and the unpickler raise unrelated types
        cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
        if cached.exists():
            raise UserError(f"{cached} is damaged. Delete it, and it is fetched again.") from error
        raise UserError(
            f"Cannot fetch {source}: {error}\nDownload {weights.url} and save it as {cached}."
        ) from error
    overrides = _COCO_WEIGHTS_SETTINGS.get(name)
    return convert_state_dict(state, architecture=name, overrides=overrides, source=source)


def convert_file(
    path: Path,
    classes: Sequence[str] | None = None,
    architecture: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> StoredModel:
    """Convert a saved state dict, or a checkpoint that holds one."""
    saved = _read_checkpoint(path)
    if published := _published_as(path):
        overrides = _COCO_WEIGHTS_SETTINGS.get(published, {}) | dict(overrides or {})
    arguments = saved.get("args") if isinstance(saved, Mapping) else None
    trained_as = str(getattr(arguments, "model", None))
    architecture = architecture or published or (trained_as in ARCHITECTURES and trained_as) or None
    return convert_state_dict(saved, classes, architecture, overrides, str(path))


def convert_state_dict(
    state: Any,
    classes: Sequence[str] | None = None,
    architecture: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    source: str = "The state dict",
) -> StoredModel:
    """The same detector in our form. `overrides` are dotted keys under `model`."""
    state = _detector_state(state, source)
    try:
        weights = layout.our_weights(state, layout.pyramid_channels(state))
        settings = layout.inferred_settings(state, weights)
        outputs = len(state[layout.CLASS_LAYER])
    except (LookupError, ValueError, TypeError, ArithmeticError, RuntimeError) as error:
        raise UserError(
            f"{source} is a Faster R-CNN, but not on one of torchvision's ResNet or MobileNetV3 "
            "pyramids, which are those that can be converted."
        ) from error
    settings |= _architecture_settings(architecture, layout.is_mobilenet(state), source)
    config = parse(ModelConfig, settings | dict(overrides or {}), "model.")
    per_cell = len(config.anchors.ratios) * len(config.anchors.sizes[0])
    if per_cell != len(weights["rpn.logits.weight"]):
        raise UserError(
            f"{source} has {len(weights['rpn.logits.weight'])} anchors a cell, not {per_cell}. "
            "Give those that it was trained with, as model.anchors.sizes and model.anchors.ratios."
        )
    card = ModelCard(config, _class_names(classes, outputs, source), tuple(range(1, outputs)))
    model = StoredModel(card, weights, source)
    model.check_fit(config)
    check_finite(model)
    return model


def _coco_weights(name: str) -> Any:
    return torchvision.models.get_model_weights(name).COCO_V1


def _published_as(path: Path) -> str | None:
    """Which COCO model this very file is, if any: their addresses end in its checksum."""
    with path.open("rb") as file:
        ending = f"-{hashlib.file_digest(file, 'sha256').hexdigest()[:8]}.pth"
    return next((name for name in ARCHITECTURES if _coco_weights(name).url.endswith(ending)), None)


def _read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give the path of a torchvision state dict.")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        # The reference scripts save their arguments beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged or holds more than weights, and loading it could run code. Nothing "
            "was run. Save the weights alone, with torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # a damaged archive raises almost any type
        raise UserError(f"{path} is damaged, cut short or not a PyTorch state dict.") from error


def _detector_state(saved: Any, source: str) -> dict[str, Tensor]:
    """The detector's tensors, out of any checkpoint, without prefixes such as `module.`."""
    for state in (saved, *saved.values()) if isinstance(saved, Mapping) else ():
        for name in state if isinstance(state, Mapping) else ():
            if isinstance(name, str) and name.endswith(layout.CLASS_LAYER):
                prefix = name.removesuffix(layout.CLASS_LAYER)
                return {
                    str(key).removeprefix(prefix): value
                    for key, value in state.items()
                    if str(key).startswith(prefix) and isinstance(value, Tensor)
                }
    raise UserError(
        f"{source} is not a torchvision Faster R-CNN: it has no tensor {layout.CLASS_LAYER}."
    )


def _architecture_settings(architecture: str | None, is_mobilenet: bool, source: str) -> Tree:
    fitting = [name for name in ARCHITECTURES if ("mobilenet" in name) == is_mobilenet]
    if architecture in fitting:
        return ARCHITECTURES[architecture]
    if is_mobilenet:
        raise UserError(
            f"{source} is one of torchvision's two MobileNet models, whose weights look alike. "
            f"Say which: architecture={' or architecture='.join(fitting)}."
        )
    if architecture is not None:
        raise UserError(f"{source} is a ResNet, not architecture={architecture}. Leave that out.")
    return {}


def _class_names(given: Sequence[str] | None, outputs: int, source: str) -> tuple[str, ...]:
    """A name for each output but the background. Repeats, such as COCO's N/A, get their number."""
    if outputs < 2:
        raise UserError(f"{source} has no class besides the background.")
    if given is None:
        coco = _coco_weights("fasterrcnn_resnet50_fpn").meta["categories"]
        given = coco if outputs == len(coco) else [str(number) for number in range(1, outputs)]
    if len(given) == outputs and given[0].strip("_").lower() in _BACKGROUND_NAMES:
        given = given[1:]
    if len(given) != outputs - 1:
        raise UserError(
            f"classes has {len(given)} names, but {source} has {outputs - 1} classes. Name labels "
            f"1 to {outputs - 1} in order; label 0 is the background."
        )
    uses = Counter(given)
    return tuple(name if uses[name] == 1 else f"{name} {n}" for n, name in enumerate(given, 1))
