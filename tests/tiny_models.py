"""Small untrained models of each family, whose scores and boxes vary as a trained one's do."""

import numpy as np
import torch

from frcnn.config.model import ModelConfig
from frcnn.config.section import updated
from frcnn.data.synthetic import Scene, draw_scene
from frcnn.model_file import ModelCard, StoredModel, describe, write_model
from frcnn.models.detector import Detector
from frcnn.ops.resize import stack_on_canvas

CLASSES = ("cat", "traffic light", "écureuil <&>")
SMALL = {
    "input.short_side": 64,
    "input.long_side": 112,
    "backbone.name": "test_resnet",
    "backbone.strides": [8, 16],
    "neck.channels": 16,
    "anchors.sizes": [[16], [32], [64]],
    "rpn.test_pre_nms": 60,
    "rpn.test_top_n": 40,
    "roi.width": 32,
    "roi.canonical_size": 32,
    "test.max_detections": 30,
}
ONE_MAP = {"backbone.strides": [16], "neck.kind": "none", "anchors.sizes": [[16, 32, 64]]}


def write_tiny_model(path, changes=None, thresholds=None, base=SMALL):
    torch.manual_seed(0)
    detector = Detector(updated(ModelConfig(), base | (changes or {})), len(CLASSES)).eval()
    _spread_outputs(detector)
    card = ModelCard(describe(detector), CLASSES, (3, 7, 9), thresholds)
    write_model(path, StoredModel(card, detector.state_dict()))
    return path


def _spread_outputs(detector):
    """Scale each last layer until its outputs on one picture have a useful spread."""

    def standardise(layer, inputs, output):
        by_channel = output.movedim(1, 0).flatten(1)
        if layer not in done:
            scale = spreads[layer] / by_channel.std(1)
            layer.weight.view(len(scale), -1).mul_(scale[:, None])
            layer.bias.copy_(-by_channel.mean(1) * scale)
            done.add(layer)
            return layer.forward(*inputs)

    spreads, done = {detector.rpn.logits: 1.0, detector.rpn.deltas: 0.2}, set()
    for head in detector.roi_heads.heads:
        spreads |= {head.logits: 1.5, head.deltas: 0.7}
    for layer in spreads:
        layer.register_forward_hook(standardise)
    with torch.no_grad():
        detector(stack_on_canvas([torch.from_numpy(picture(64, 96))], (64, 96)))


def picture(height, width, seed=0):
    """Shapes on clutter, with grain: flat colour would give equal scores, in no fixed order."""
    rng = np.random.default_rng(seed)
    side = min(height, width)
    scene = Scene(height, width, objects=(2, 4), sizes=(side / 4, side / 2))
    return np.array(draw_scene(scene, rng)[0]) ^ rng.integers(0, 8, (height, width, 3), np.uint8)
