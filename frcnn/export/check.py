"""Holding an exported graph against the model that it came from."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray

from frcnn.config.model import InputConfig
from frcnn.data.synthetic import Scene, draw_scene
from frcnn.export.graph import INPUT, Detect
from frcnn.models.detector import Detector
from frcnn.ops.resize import resize, stack_on_canvas

BOX_TOLERANCE = 0.1  # in the network's pixels
SCORE_TOLERANCE = 0.002
# Rounding can swap two nearly equal scores, and so change what NMS or a top-n keeps.
LEAST_AGREEMENT = 0.9


class Comparison(NamedTuple):
    height: int
    width: int
    detections: int  # PyTorch's
    same_detections: float  # the share that both runtimes have
    same_candidates: float  # the same for all refined proposals: a picture may have no detections

    @property
    def passed(self) -> bool:
        spare = 1 / max(self.detections, 1)  # one may lie on the threshold
        return min(self.same_detections + spare, self.same_candidates) >= LEAST_AGREEMENT


def trial_pictures(config: InputConfig) -> Iterator[NDArray[np.uint8]]:
    """One to enlarge, one to reduce, and one that the long side limits."""
    short, long = config.short_side, config.long_side
    sizes = (0.61 * short, 0.83 * short), (1.9 * short, 1.3 * short), (0.3 * long, 1.1 * long)
    for seed, size in enumerate(sizes):
        height, width = (max(round(side), 32) for side in size)
        side = min(height, width)
        scene = Scene(height, width, objects=(3, 6), sizes=(side / 6, side / 2))
        yield np.array(draw_scene(scene, np.random.default_rng(seed))[0])


@torch.inference_mode()
def compare(
    session: onnxruntime.InferenceSession, detector: Detector, picture: NDArray[np.uint8]
) -> Comparison:
    config, (height, width) = detector.config.input, picture.shape[:2]
    size = config.resized(height, width)
    pixels, sizes = stack_on_canvas([resize(torch.from_numpy(picture), size)], config.canvas(*size))
    canvas = pixels[0].permute(1, 2, 0)[:, None, :, None]
    ours = [t.numpy() for t in Detect(detector)(canvas, sizes[0], torch.tensor([height, width]))]
    theirs = session.run(None, {INPUT: picture})

    unit = BOX_TOLERANCE / config.scale(height, width)
    detections = (
        np.column_stack([boxes / unit, scores / SCORE_TOLERANCE, 2 * labels])
        for boxes, scores, labels, _, _ in (ours, theirs)
    )
    candidates = (
        np.column_stack([boxes / BOX_TOLERANCE, scores / SCORE_TOLERANCE])
        for *_, boxes, scores in (ours, theirs)
    )
    return Comparison(height, width, len(ours[0]), _shared(*detections), _shared(*candidates))


def _shared(ours: NDArray, theirs: NDArray) -> float:
    """The share of both tables' rows that the other table has too, to within 1 in each column."""
    pairs = (ours, theirs), (theirs, ours)
    hits = [(np.abs(other - row) <= 1).all(1).any() for rows, other in pairs for row in rows]
    return float(np.mean(hits)) if hits else 1.0
