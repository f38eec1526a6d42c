"""The target layer for one image, as docs/method.md words it. Slow and plain on purpose."""

import math

import torch
from torchvision.ops import box_iou

IGNORED, NEGATIVE, POSITIVE = -1, 0, 1


def anchors(rows, columns, stride, sizes, ratios):
    found = []
    for row in range(rows):
        for column in range(columns):
            x, y = (column + 0.5) * stride, (row + 0.5) * stride
            for ratio in ratios:
                for size in sizes:
                    width, height = size / math.sqrt(ratio), size * math.sqrt(ratio)
                    found.append((x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    return torch.tensor(found, dtype=torch.float64)


def max_iou(candidates, objects, positive_iou, negative_iou, best_is_positive):
    """Each candidate's state and object."""
    if len(objects) == 0:
        return [NEGATIVE] * len(candidates), [0] * len(candidates)
    ious = box_iou(candidates, objects)
    tops = ious.amax(0).tolist()
    states, owners = [], []
    for row in ious.tolist():
        state = IGNORED
        if max(row) < negative_iou:
            state = NEGATIVE
        if best_is_positive and any(0 < top == iou for iou, top in zip(row, tops, strict=True)):
            state = POSITIVE
        if max(row) >= positive_iou and max(row) > 0:
            state = POSITIVE
        states.append(state)
        owners.append(row.index(max(row)))
    return states, owners


def greedy(candidates, objects, positive_iou, *unused):
    states, owners = max_iou(candidates, objects, positive_iou, 2.0, False)
    ious = box_iou(candidates, objects)
    while ious.numel() and ious.max() > 0:
        candidate, owner = (ious == ious.max()).nonzero()[0].tolist()
        states[candidate], owners[candidate] = POSITIVE, owner
        ious[candidate] = ious[:, owner] = -1
    return states, owners


def sample(states, noise, samples, positive_fraction):
    """The positives and the negatives drawn: those with the most noise."""
    order = sorted(range(len(states)), key=lambda index: -noise[index])
    positives = [i for i in order if states[i] == POSITIVE][: int(samples * positive_fraction)]
    return positives, [i for i in order if states[i] == NEGATIVE][: samples - len(positives)]


def deltas(candidate, target, weights):
    (xa, ya, wa, ha), (xb, yb, wb, hb) = (
        ((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)
        for left, top, right, bottom in (candidate.tolist(), target.tolist())
    )
    plain = (xb - xa) / wa, (yb - ya) / ha, math.log(wb / wa), math.log(hb / ha)
    return [weight * value for weight, value in zip(weights, plain, strict=True)]


def rpn_targets(boxes, size, objects, noise, config):
    """{anchor: (is an object, deltas, inside weight, outside weight)} of the sampled anchors."""
    margin = config.border_margin
    inside = [
        index
        for index, (left, top, right, bottom) in enumerate(boxes.tolist())
        if min(left, top) >= -margin and right <= size[1] + margin and bottom <= size[0] + margin
    ]
    states, owners = max_iou(boxes[inside], objects, config.positive_iou, config.negative_iou, True)
    drawn = noise[inside].tolist()
    positives, negatives = sample(states, drawn, config.samples, config.positive_fraction)
    outside = 1 / len(positives + negatives)
    targets = {inside[i]: (False, [0.0] * 4, 0.0, outside) for i in negatives}
    for i in positives:
        offsets = deltas(boxes[inside[i]], objects[owners[i]], config.delta_weights)
        targets[inside[i]] = (True, offsets, config.inside_weight, outside)
    return targets
