"""The standard ONNX operators for the detector's own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from onnxscript import opset18

OPSET = 18
op: Any = opset18  # its annotations do not let a constant stand for a typed input


def translations() -> dict[Callable[..., Any], Any]:
    return {
        torch.ops.frcnn.nms.default: _nms,
        torch.ops.torchvision.roi_align.default: _roi_align,
        torch.ops.torchvision.roi_pool.default: _roi_pool,
    }


def _nms(boxes: Any, scores: Any, valid: Any, iou_threshold: float, limit: int) -> Any:
    """Each row is an image with one class; the chosen indices become a mask again."""
    lowest = op.Constant(value_floats=[float(np.finfo(np.float32).min)])
    chosen = op.NonMaxSuppression(
        boxes,
        op.Unsqueeze(op.Where(valid, scores, lowest), [1]),
        op.Constant(value_ints=[limit]),
        op.Constant(value_floats=[float(iou_threshold)]),
        op.Constant(value_floats=[float(np.finfo(np.float32).min / 2)]),
    )
    slots = op.Gather(chosen, op.Constant(value_ints=[0, 2]), axis=1)
    ones = op.Expand(op.Constant(value_float=1.0), op.Shape(chosen, end=1))
    marks = op.ScatterND(op.ConstantOfShape(op.Shape(scores)), slots, ones)
    return op.Cast(marks, to=TensorProto.BOOL)


def _roi_align(
    features: Any, rois: Any, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Any:
    return op.RoiAlign(
        features,
        op.Gather(rois, op.Constant(value_ints=[1, 2, 3, 4]), axis=1),
        op.Cast(op.Gather(rois, op.Constant(value_int=0), axis=1), to=TensorProto.INT64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=samples,
        spatial_scale=scale,
    )


def _roi_pool(features: Any, rois: Any, scale: float, height: int, width: int) -> Any:
    pooled = op.MaxRoiPool(features, rois, pooled_shape=[height, width], spatial_scale=scale)
    return pooled, op.Cast(pooled, to=TensorProto.INT32)  # indices, which only training reads
