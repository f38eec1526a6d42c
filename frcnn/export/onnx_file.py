"""Writing model.onnx, but only once onnxruntime has agreed with PyTorch."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from frcnn.errors import UserError
from frcnn.export.check import Comparison, compare, trial_pictures
from frcnn.export.graph import OUTPUTS, build_graph
from frcnn.files import write_atomically
from frcnn.models.detector import Detector
from frcnn.predictor import Predictor


def export_onnx(
    predictor: Predictor, path: Path, pictures: Sequence[NDArray[np.uint8]] = ()
) -> list[Comparison]:
    """`predictor` is on the CPU. The check uses generated pictures, and any `pictures`."""
    detector = predictor.detector
    _require_exportable(detector)
    model = build_graph(predictor)
    comparisons = _check(model, detector, [*trial_pictures(detector.config.input), *pictures])
    del model.graph.output[len(OUTPUTS) :]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, model.SerializeToString())
    return comparisons


def _require_exportable(detector: Detector) -> None:
    if set(detector.config.test.scales) != {1}:
        raise UserError("Several test scales cannot be exported. Add 'model.test.scales=[1]'.")
    if sum(part.nbytes for part in detector.parameters()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise UserError("One ONNX file holds at most 2 GB, and this model's weights are more.")


def _check(
    model: onnx.ModelProto, detector: Detector, pictures: Sequence[NDArray[np.uint8]]
) -> list[Comparison]:
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
        comparisons = [compare(session, detector, picture) for picture in pictures]
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise UserError(
            f"onnxruntime {onnxruntime.__version__} cannot run the exported model, so nothing "
            f"was written: {str(error)[:400]}"
        ) from error
    for each in comparisons:
        if not each.passed:
            raise UserError(
                f"On a picture of {each.width} x {each.height}, onnxruntime agrees with PyTorch on "
                f"only {each.same_detections:.0%} of the detections and {each.same_candidates:.0%} "
                "of the proposals, so nothing was written. The backbone may not export for "
                "pictures of any size."
            )
    return comparisons
