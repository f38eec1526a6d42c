"""A trained model as one safetensors file, which loads with no data, config or network."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from frcnn.annotations import UserId
from frcnn.config.model import ModelConfig
from frcnn.config.section import Fraction, updated
from frcnn.errors import UserError
from frcnn.files import write_atomically
from frcnn.models.detector import Detector

FORMAT_VERSION = 1
_WEIGHT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)


class Origin(msgspec.Struct, frozen=True):
    """The run that a model came from."""

    step: int = 0
    pictures: tuple[str, ...] = ()  # short hashes of a few training pictures
    train_split: str | None = None  # the splits that the user named
    val_split: str | None = None
    held_out: Fraction | None = None  # the share of training kept for validation instead


class ModelCard(msgspec.Struct, frozen=True):
    """All that a model file holds besides weights. Each field is JSON under its own name."""

    model: ModelConfig  # the architecture and the preprocessing
    classes: tuple[str, ...]
    class_ids: tuple[UserId, ...]
    thresholds: tuple[Fraction, ...] | None = None  # for display, one a class; never for scoring
    origin: Origin = Origin()

    def __post_init__(self) -> None:
        lengths = {len(self.classes), len(self.class_ids), len(self.thresholds or self.classes)}
        if len(lengths) != 1 or not self.classes:
            raise ValueError("classes, class_ids and thresholds must be equally long")
        if len(set(self.classes)) != len(self.classes):
            raise ValueError("two classes have the same name")


@dataclass(frozen=True)
class StoredModel:
    card: ModelCard
    weights: dict[str, Tensor]
    source: str = ""  # what messages call it

    def build(self, overrides: Mapping[str, Any] | None = None) -> Detector:
        """The detector, on the CPU and in eval mode. `overrides` are dotted keys under `model`."""
        config = updated(self.card.model, overrides or {}, "model.")
        self.check_fit(config)
        detector = Detector(config, len(self.card.classes))
        if any(tensor.dtype == torch.float64 for tensor in self.weights.values()):
            detector.double()
        detector.load_state_dict(self.weights)
        return detector.eval()

    def check_fit(self, config: ModelConfig) -> None:
        """Compare shapes before anything is allocated: a damaged card may ask for terabytes."""
        try:
            with torch.device("meta"):
                needed = Detector(config, len(self.card.classes)).state_dict()
        except UserError as error:
            raise UserError(f"{self.source}: {error}") from error
        for name in needed | self.weights:
            stored, wanted = (
                str(list(state[name].shape)) if name in state else "absent"
                for state in (self.weights, needed)
            )
            if stored != wanted:
                what = (
                    "it describes" if config == self.card.model else "these model.* keys describe"
                )
                raise UserError(
                    f"{self.source}: the weights do not fit the model that {what}. "
                    f"{name[:200]} is {stored} in the weights and {wanted} in the model."
                )


def describe(detector: Detector) -> ModelConfig:
    """Its config with the normalisation spelt out, so that later timm releases cannot move it."""
    config = detector.config
    mean, std = (
        config.input.mean or detector.backbone.mean,
        config.input.std or detector.backbone.std,
    )
    return updated(config, {"input.mean": mean, "input.std": std})


def write_tensors(path: Path, tensors: Mapping[str, Tensor], fields: msgspec.Struct) -> None:
    """Write tensors, with each of `fields` as JSON in the metadata."""
    values = {"format_version": FORMAT_VERSION, **msgspec.structs.asdict(fields)}
    metadata = {name: msgspec.json.encode(value).decode() for name, value in values.items()}
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(plain, metadata))


def read_tensors(path: Path, kind: type[Any], what: str) -> tuple[dict[str, Tensor], Any]:
    """The inverse of `write_tensors`. `what` names the kind of file in messages."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give the path of a {what}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get("format_version"), what)
            names = [name for name in kind.__struct_fields__ if name in metadata]
            fields = msgspec.convert({n: msgspec.json.decode(metadata[n]) for n in names}, kind)
            # Copies, since the mapped file may be replaced while they are in use.
            return {name: file.get_tensor(name).clone() for name in file.keys()}, fields  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is damaged, cut short or not a {what} ({error}). "
            "For a torchvision state dict, run `frcnn convert` first."
        ) from error
    except (msgspec.MsgspecError, RecursionError) as error:
        raise UserError(f"{path} has damaged metadata: {error}.") from error


def _check_version(path: Path, version: str | None, what: str) -> None:
    if version is None:
        raise UserError(f"{path} is a safetensors file, but not an frcnn {what}.")
    if version != str(FORMAT_VERSION):
        raise UserError(
            f"{path} has format version {version[:20]}, and this frcnn reads {FORMAT_VERSION}. "
            "Install a newer frcnn."
        )


def write_model(path: Path, model: StoredModel) -> None:
    write_tensors(path, model.weights, model.card)


def read_model(path: str | Path) -> StoredModel:
    weights, card = read_tensors(Path(path), ModelCard, "model file")
    model = StoredModel(card, weights, str(path))
    check_finite(model)
    return model


def check_finite(model: StoredModel) -> None:
    for name, tensor in model.weights.items():
        if tensor.dtype not in _WEIGHT_TYPES or not tensor.isfinite().all():
            raise UserError(
                f"{model.source} is damaged: {name[:200]} holds values that are not finite numbers."
            )
