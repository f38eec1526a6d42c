"""The standard ONNX operators for the detector's own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from onnxscript import BOOL, FLOAT, opset18, script

OPSET = 18
op: Any = opset18  # its annotations do not let a constant stand for a typed input


def translations() -> dict[Callable[..., Any], Any]:
    return {
        torch.ops.frcnn.nms.default: _nms,
        torch.ops.frcnn.soft_nms.default: _soft_nms,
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


@script(default_opset=opset18)
def _soft_nms(
    boxes: FLOAT, scores: FLOAT, valid: BOOL, iou_threshold: float, min_score: float, limit: int
) -> FLOAT:
    """ONNX has no such operator, so this becomes a Loop that makes one pick in each row."""
    waiting = op.Where(valid, scores, 0.0)
    picked = op.ConstantOfShape(op.Shape(scores))
    low, high = op.Split(boxes, axis=2, num_outputs=2)
    areas = op.ReduceProd(high - low, [2], keepdims=0)
    for _pick in range(limit):
        index = op.ArgMax(waiting, axis=1)
        score = op.GatherElements(waiting, index, axis=1)
        kept = op.Where(score > min_score, score, 0.0)
        picked = op.ScatterElements(picked, index, kept, axis=1, reduction="add")
        at = op.Unsqueeze(index, [2])
        start = op.Max(low, op.GatherND(low, at, batch_dims=1))
        end = op.Min(high, op.GatherND(high, at, batch_dims=1))
        shared = op.ReduceProd(op.Relu(end - start), [2], keepdims=0)
        overlap = shared / (areas + op.GatherElements(areas, index, axis=1) - shared)
        waiting = op.Where(overlap > iou_threshold, waiting * (1.0 - overlap), waiting)
        waiting = op.ScatterElements(waiting, index, score * 0.0, axis=1)
        finished = op.ReduceMax(waiting, keepdims=0) <= min_score
        if finished:
            break
    return picked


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
