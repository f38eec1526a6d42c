"""Tracing the detector into an ONNX graph."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import torch
from torch import Tensor, nn
from torch.export import Dim

from frcnn import __version__
from frcnn.errors import UserError
from frcnn.export.operators import OPSET, translations
from frcnn.export.preprocess import Preprocess
from frcnn.models.detector import Detector
from frcnn.ops.resize import rescale_boxes
from frcnn.predictor import Predictor
from frcnn.structures import Images

INPUT = "image"
OUTPUTS = ("boxes", "scores", "labels")
PROBES = ("candidate_boxes", "candidate_scores")  # outputs that only the check reads
_JOINTS = ("canvas", "size", "original_size")


class Detect(nn.Module):
    """From what `Preprocess` gives to `OUTPUTS` and `PROBES`."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, canvas: Tensor, size: Tensor, original: Tensor) -> tuple[Tensor, ...]:
        pixels = canvas.flatten(2, 3).flatten(0, 1).permute(2, 0, 1)
        stages = self.detector.stages(Images(pixels[None], size[None]))
        boxes, scores, labels, valid = (part[0] for part in stages.detections)
        kept = valid.nonzero()[:, 0]
        found = (part[kept] for part in (rescale_boxes(boxes, size, original), scores, labels))
        return *found, stages.boxes[0, :, 0], stages.scores[0].amax(1)


def build_graph(predictor: Predictor) -> onnx.ModelProto:
    """The two halves are traced apart, so that no size inside the detector depends on data."""
    config = predictor.detector.config
    step = config.input.canvas_multiple
    # Unequal sides, and no map of side 1: the tracer would take either for a rule.
    rows, columns = 512 // step + 3, 512 // step + 8
    image = torch.zeros(48, 80, 3, dtype=torch.uint8)
    canvas = torch.zeros(rows, step, columns, step, 3, dtype=torch.uint8)
    first = _trace(Preprocess(config.input), {INPUT: image}, (0, 1), _JOINTS)
    examples = dict(zip(_JOINTS, (canvas, torch.tensor([1, 1]), torch.tensor([1, 1])), strict=True))
    model = _trace(Detect(predictor.detector), examples, (0, 2), OUTPUTS + PROBES)
    _prepend(first.graph, model.graph)

    _name_axes(model.graph.input[:1], "height", "width")
    _name_axes(model.graph.output[: len(OUTPUTS)], "detections")
    model.producer_name, model.producer_version = "frcnn", __version__
    facts = {
        "classes": predictor.classes,
        "class_ids": predictor.card.class_ids,
        "thresholds": list(predictor.thresholds.values()),
    }
    onnx.helper.set_model_props(model, {name: json.dumps(fact) for name, fact in facts.items()})
    return model


def _trace(
    module: nn.Module, examples: dict[str, Tensor], free_axes: Sequence[int], outputs: Sequence[str]
) -> onnx.ModelProto:
    """`free_axes` are those of the first input that may have any length."""
    shapes = [dict.fromkeys(free_axes, Dim.DYNAMIC), *[None] * (len(examples) - 1)]
    try:
        with _quiet(), torch.no_grad():
            traced = torch.export.export(
                module.eval(), tuple(examples.values()), dynamic_shapes=shapes, strict=False
            )
            program = torch.onnx.export(
                traced,
                input_names=list(examples),
                output_names=list(outputs),
                opset_version=OPSET,
                custom_translation_table=translations(),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:  # the tracers raise many unrelated types
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise UserError(
            f"PyTorch cannot export this model for pictures of any size: {cause}\n"
            "ResNet, VGG, MobileNet and ConvNeXt backbones are known to export."
        ) from error
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The tracer's notes hold stack traces, with the paths of this machine.
    bodies = [attribute.g for node in graph.node for attribute in node.attribute]
    nodes = [node for owner in (graph, *bodies) for node in owner.node]
    for part in (graph, *nodes, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    graph.ClearField("value_info")  # its sizes are named after the tracer's symbols
    return model


def _prepend(first: onnx.GraphProto, graph: onnx.GraphProto) -> None:
    """Feed `graph` from `first`, in place: `onnx.compose.merge_graphs` would copy the weights."""
    first = onnx.compose.add_prefix_graph(
        first, "preprocess/", rename_inputs=False, rename_outputs=False
    )
    nodes = [*first.node, *graph.node]
    for field, values in ((graph.node, nodes), (graph.input, first.input)):
        del field[:]
        field.extend(values)
    graph.initializer.extend(first.initializer)


def _name_axes(values: Sequence[onnx.ValueInfoProto], *names: str) -> None:
    for value in values:
        for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
            axis.dim_param = name


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, about which a user can do nothing."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
