"""Proposals and detections for one image, with loops and torchvision's NMS."""

import math

import torch
from torchvision.ops import clip_boxes_to_image, nms


def decoded(box, deltas, weights):
    left, top, right, bottom = box.tolist()
    dx, dy, dw, dh = (delta / w for delta, w in zip(deltas.tolist(), weights, strict=True))
    x, y = (left + right) / 2 + dx * (right - left), (top + bottom) / 2 + dy * (bottom - top)
    width = (right - left) * min(math.exp(dw), 1000 / 16)
    height = (bottom - top) * min(math.exp(dh), 1000 / 16)
    corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return torch.tensor(corners, dtype=box.dtype)


def proposals(logits, deltas, anchors, levels, size, config):
    """(logit, box) pairs, best first. `levels` lists the usable anchors of each level."""
    found = []
    for level in levels:
        pairs = []
        for index in sorted(level, key=lambda index: -logits[index])[: config.test_pre_nms]:
            box = decoded(anchors[index], deltas[index], config.delta_weights)
            box = clip_boxes_to_image(box, size)
            large = min(box[2] - box[0], box[3] - box[1]) >= config.min_size
            if large and logits[index].sigmoid() >= config.min_score:
                pairs.append((logits[index], box))
        found += _after_nms(pairs, config.nms_iou)
    return sorted(found, key=lambda pair: -pair[0])[: config.test_top_n]


def detections(scores, boxes, config):
    """(score, box, class) triples, best first, from scores [N, classes] and their boxes."""
    found = []
    for label in range(scores.shape[1]):
        pairs = zip(scores[:, label], boxes[:, label], strict=True)
        pairs = [(score, box) for score, box in pairs if score > config.min_score]
        found += [(*pair, label) for pair in _after_nms(pairs, config.nms_iou)]
    return sorted(found, key=lambda triple: -triple[0])[: config.max_detections]


def _after_nms(pairs, iou):
    if not pairs:
        return []
    scores, boxes = map(torch.stack, zip(*pairs, strict=True))
    return [pairs[index] for index in nms(boxes, scores, iou)]
