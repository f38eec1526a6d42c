"""Repeat-factor sampling (Gupta et al., LVIS): pictures of rare classes are seen more often."""

import numpy as np
from numpy.typing import NDArray

from frcnn.annotations import Annotations


def epoch_images(annotations: Annotations, threshold: float, seed: int) -> NDArray[np.int64]:
    """The pictures of one epoch, in order.

    A class that is in a share f of the pictures has the factor sqrt(threshold / f), and at least 1.
    A picture takes the largest factor of its classes, rounded up or down by a seeded draw.
    """
    count = len(annotations)
    if not threshold:
        return np.arange(count)
    objects = ~annotations.ignore
    pairs = annotations.labels[objects] * count + annotations.image_index[objects]
    labels, images = np.divmod(np.unique(pairs), count)
    factors = np.ones(count)
    np.maximum.at(factors, images, np.sqrt(threshold * count / np.bincount(labels)[labels]))
    repeats = np.floor(factors + np.random.default_rng(seed).random(count))
    return np.repeat(np.arange(count), repeats.astype(np.int64))
