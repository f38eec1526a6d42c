"""Making room for pictures that hold many objects."""

from frcnn.annotations import Annotations
from frcnn.config.model import ModelConfig
from frcnn.config.section import Tree
from frcnn.metrics.matching import detection_cap

COCO_CAP = 100


def room_for_objects(model: ModelConfig, split: Annotations) -> Tree:
    """Keys under `model` that would otherwise cap the score of a split denser than COCO."""
    cap = detection_cap(split)
    needed = {
        "test.max_detections": (model.test.max_detections, cap),
        "rpn.test_top_n": (model.rpn.test_top_n, 2 * cap),
        "rpn.test_pre_nms": (model.rpn.test_pre_nms, 4 * cap),
    }
    return {key: least for key, (now, least) in needed.items() if cap > COCO_CAP and now < least}
