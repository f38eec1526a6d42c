"""Starting a detector from a trained one."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from frcnn.errors import UserError
from frcnn.model_file import StoredModel
from frcnn.models.detector import Detector

_CLASS_LAYER = re.compile(r"roi_heads\.heads\.\d+\.(logits|deltas)\.")
_NAMES_SHOWN = 12


@torch.no_grad()
def transfer(stored: StoredModel, detector: Detector, classes: Sequence[str]) -> str:
    """Copy every weight that fits, and class outputs where names match. Says what was kept."""
    before = {name: index for index, name in enumerate(stored.card.classes)}
    pairs = [(index, before[name]) for index, name in enumerate(classes) if name in before]
    boxes_per_class = (
        detector.config.roi.class_specific_boxes,
        stored.card.model.roi.class_specific_boxes,
    )
    state, new = detector.state_dict(), []
    for name, tensor in state.items():
        if name.startswith("roi_heads.dynamic."):
            continue  # these follow the new data
        source, layer = stored.weights.get(name), _CLASS_LAYER.match(name)
        if source is None or source.shape[1:] != tensor.shape[1:]:
            new.append(name)
        elif layer and layer[1] == "logits":
            _copy_rows(source, tensor, [(0, 0), *((to + 1, at + 1) for to, at in pairs)], 1)
        elif layer and all(boxes_per_class):
            _copy_rows(source, tensor, pairs, 4)
        elif source.shape == tensor.shape and not (layer and any(boxes_per_class)):
            tensor.copy_(source)
        else:
            new.append(name)

    if any(name.startswith("backbone.") and state[name].dim() > 1 for name in new):
        raise UserError(
            f"{stored.source} has the backbone {stored.card.model.backbone.name}, whose weights do "
            "not fit this model's. init brings its own architecture: leave the backbone as it is."
        )
    parts = dict.fromkeys(name.rpartition(".")[0] for name in new)
    return (
        f"From {stored.source}: kept {len(state) - len(new)} of {len(state)} tensors.\n"
        f"  Classes kept: {_listed([name for name in classes if name in before])}\n"
        f"  Classes new: {_listed([name for name in classes if name not in before])}\n"
        f"  Layers new: {_listed(list(parts))}"
    )


def _copy_rows(source: Tensor, target: Tensor, pairs: list[tuple[int, int]], rows: int) -> None:
    """Each class has `rows` rows; `pairs` are its place in `target` and in `source`."""
    for to, at in pairs:
        target[to * rows : (to + 1) * rows] = source[at * rows : (at + 1) * rows]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more if names else "none"
