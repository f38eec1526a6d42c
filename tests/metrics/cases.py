"""Small splits and detections, written by hand or drawn from a seed."""

from dataclasses import replace

import numpy as np

from frcnn.annotations import Annotations, Results


def split_of(images, classes=("a", "b", "c"), **changes):
    """`images` holds a list of (label, x1, y1, x2, y2) for each image."""
    rows = np.array([row for image in images for row in image], float).reshape(-1, 5)
    annotations = Annotations(
        name="val",
        classes=tuple(classes),
        class_ids=tuple(range(1, len(classes) + 1)),
        image_ids=tuple(range(len(images))),
        files=tuple(f"absent/{index}.jpg" for index in range(len(images))),
        sizes=np.full((len(images), 2), 400),
        offsets=np.cumsum([0, *map(len, images)]),
        boxes=rows[:, 1:],
        labels=rows[:, 0].astype(np.int64),
        areas=(rows[:, 3:] - rows[:, 1:3]).prod(axis=1),
        crowd=np.zeros(len(rows), bool),
        difficult=np.zeros(len(rows), bool),
    )
    return replace(annotations, **changes)


def results_of(*rows):
    """Rows of (image, label, score, x1, y1, x2, y2)."""
    table = np.array(rows, float).reshape(-1, 7)
    return Results(table[:, 0].astype(int), table[:, 3:], table[:, 2], table[:, 1].astype(int))


def fed_back(annotations, **changes):
    """The labels themselves, as detections."""
    scores = np.linspace(0.99, 0.6, len(annotations.labels))
    results = Results(annotations.image_index, annotations.boxes, scores, annotations.labels)
    return replace(results, **changes)


def simulated(seed, images=30, classes=3, noise=0.07, detector_seed=None):
    """A split, and a detector that misses, blurs, misnames, repeats and invents objects."""
    random = np.random.default_rng(seed)
    counts = random.poisson(4, images)
    corners, sides = (
        random.uniform(0, 280, (counts.sum(), 2)),
        random.uniform(15, 120, (counts.sum(), 2)),
    )
    rows = np.column_stack([random.integers(classes, size=len(sides)), corners, corners + sides])
    annotations = split_of(
        np.split(rows, counts.cumsum()[:-1]), [f"class {n}" for n in range(classes)]
    )

    random = np.random.default_rng([seed, detector_seed or 0, 1])
    difficulty = random.uniform(0.5, 1.5, images)
    source = np.repeat(np.arange(len(rows)), random.choice(3, len(rows), p=(0.1, 0.6, 0.3)))
    image = annotations.image_index[source]
    blur = random.normal(0, noise, (len(source), 4)) * difficulty[image, None]
    boxes = annotations.boxes[source] + blur * np.tile(sides[source], 2)
    boxes = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    misnamed, invented = random.random((2, len(source))) < 0.08
    labels = (annotations.labels[source] + misnamed) % classes
    image = np.where(invented, random.integers(images, size=len(source)), image)
    scores = random.uniform(0.3, 1, len(source)) * np.where(misnamed | invented, 0.7, 1)
    return annotations, Results(image, boxes, scores, labels)
