"""The settings of a training run."""

import time
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from frcnn.config.model import ModelConfig, Side
from frcnn.config.section import (
    Count,
    Fraction,
    Index,
    NonNegative,
    PathText,
    Positive,
    Section,
    Tree,
)

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Scorer = Literal["fast", "pycocotools"]


class DataConfig(Section, frozen=True):
    root: PathText | None = None  # a VOC, COCO or YOLO folder; null: the generated shapes
    train: str | None = None  # a split's name; join several with +
    val: str | None = None
    holdout: Annotated[float, Meta(ge=0, lt=1)] = 0.1  # of training, if there is no val split
    workers: Index | None = None  # loader processes a rank; null: from the device and cores


class AugmentConfig(Section, frozen=True):
    flip: Fraction = 0.5  # the chance of a left-right flip
    short_sides: tuple[Side, ...] = ()  # drawn from; empty: model.input.short_side
    long_side: Side | None = None  # the cap on the long side; null: model.input.long_side
    scale_range: tuple[Positive, Positive] = (1.0, 1.0)  # a further factor, drawn uniformly
    crop: tuple[Side, Side] | None = None  # a random window, at most this long and this short
    focus: Fraction = 0.0  # the chance that a crop is put on an object, of a rare class by choice
    min_visible: Fraction = 0.0  # a crop that leaves less of an object drops its label
    ignore_cut: Fraction = 0.0  # an object cut to less than this is neither learnt nor background
    brightness: Fraction = 0.0  # brightness and contrast vary by up to this share
    repeat_crowded: bool = False  # pictures with more objects than usual are repeated too
    repeat_threshold: Fraction = 0.0  # classes in fewer images than this share are repeated


class OptimConfig(Section, frozen=True):
    name: Literal["sgd", "adamw", "muon"] = "sgd"
    lr: Positive = 0.02
    backbone_lr_factor: NonNegative = 1.0
    bias_lr_factor: NonNegative = 1.0
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.9  # AdamW's first beta too
    weight_decay: NonNegative = 1e-4
    decay_norms: bool = False
    decay_biases: bool = True
    schedule: Literal["step", "cosine"] = "step"
    warmup_steps: Index = 1000
    hold_steps: Index = 0  # the cosine starts to fall after this step
    drops: tuple[Fraction, ...] = (2 / 3, 8 / 9)  # tenfold, at these shares of the run
    clip_norm: Positive | None = None
    ema: Annotated[float, Meta(ge=0, lt=1)] = 0.0  # decay of the weight average; 0 keeps none


class TrainConfig(Section, frozen=True):
    epochs: Positive | None = None
    steps: Count | None = None
    minutes: Positive | None = None
    # What keeping to the minutes did: up to each step, the run was heading for the count beside it.
    corrections: tuple[tuple[Count, Count], ...] = ()
    batch_size: Count = 16  # images an update, over all devices
    micro_batch: Count | None = None  # images a device takes at once; null: all that fit
    fixed_shapes: bool | None = None  # pad batches to a few shapes; null: when compiling
    validations: Count = 6  # evenly spaced; the last comes at the end
    val_images: Count | None = None  # validate on this many, evenly spaced; null: all
    keep: Literal["best", "last"] = "best"  # which validated model becomes best.safetensors
    save_minutes: Positive = 10.0  # between saves of the resume state
    log_steps: Count = 10
    max_bad_steps: Count = 20  # this many non-finite steps in a row end the run


class RunConfig(Section, frozen=True):
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    model: ModelConfig = ModelConfig()
    optim: OptimConfig = OptimConfig()
    train: TrainConfig = TrainConfig()
    fit: bool = True  # derive the keys that were not given from the data, device and time
    init: PathText | None = None  # a model file, or torchvision:NAME, to fine-tune
    output: PathText | None = None
    seed: Index = 0
    device: str = "auto"
    precision: Precision = "auto"
    compile: bool = False
    scorer: Scorer = "fast"


@dataclass(frozen=True)
class Request:
    """What was asked for, as dotted keys of `RunConfig`, before anything is derived."""

    recipe: Tree  # from YAML: the chosen groups, or a stored config.yaml
    typed: Tree  # from the command line; these always win
    output: str
    command: str = ""  # the shell command that continues this run
    started: float = field(default_factory=time.monotonic)  # train.minutes counts from here
