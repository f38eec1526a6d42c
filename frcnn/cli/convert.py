"""Turn a torchvision Faster R-CNN into a model file.

  frcnn convert weights=model.pth classes=[cat,dog]

`weights` is a state dict, or a checkpoint that holds one. Depth, heads and the number of classes
are read from it. `classes` names labels 1, 2 and so on. `architecture` tells the two MobileNet
models apart. What weights do not record, such as your own anchors or picture size, is given as
model.* keys.
"""

import logging
from pathlib import Path
from typing import Any

from frcnn.cli.outputs import unused_output
from frcnn.config.section import PathText, Section, flatten

log = logging.getLogger(__name__)
POSITIONAL = "weights"
FILE = "model.safetensors"


class Options(Section, frozen=True):
    weights: PathText
    classes: tuple[str, ...] | None = None
    architecture: str | None = None
    model: dict[str, Any] = {}
    output: PathText | None = None


def run(options: Options) -> None:
    from frcnn.model_file import StoredModel, write_model
    from frcnn.torchvision_models import convert_file

    path = unused_output(options.output, FILE) / FILE
    model = convert_file(
        Path(options.weights), options.classes, options.architecture, flatten(options.model)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = {name: tensor.float() for name, tensor in model.weights.items()}
    write_model(path, StoredModel(model.card, weights))
    config = model.card.model
    log.info(
        "Wrote %s: %s with %d classes, %s normalisation (eps %g), pictures of %d by at most %d.",
        path,
        config.backbone.name,
        len(model.card.classes),
        config.backbone.norm,
        config.backbone.norm_eps or 0,
        config.input.short_side,
        config.input.long_side,
    )
