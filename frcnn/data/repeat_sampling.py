"""Repeat-factor sampling (Gupta et al., LVIS, 2019): pictures of rare classes come more often."""

import numpy as np
from numpy.typing import NDArray

from frcnn.annotations import Annotations
from frcnn.config.run import AugmentConfig


def class_shares(annotations: Annotations) -> NDArray[np.float64]:
    """[classes] the share of pictures that show each class."""
    classes = len(annotations.classes)
    pairs = np.unique((annotations.image_index * classes + annotations.labels)[~annotations.ignore])
    return np.bincount(pairs % classes, minlength=classes) / len(annotations)


def epoch_images(annotations: Annotations, config: AugmentConfig, seed: int) -> NDArray[np.int64]:
    """Every picture, about sqrt(threshold / share of its rarest class) times and at least once.

    A crowded one comes sqrt(its objects / the usual number) times, if that is more.
    """
    factors = np.ones(len(annotations))
    if threshold := config.repeat_threshold:
        counted = ~annotations.ignore
        shares = class_shares(annotations)[annotations.labels[counted]]
        np.maximum.at(factors, annotations.image_index[counted], np.sqrt(threshold / shares))
    if config.repeat_crowded and not annotations.ignore.all():
        objects = np.bincount(annotations.image_index, ~annotations.ignore, len(annotations))
        factors = np.maximum(factors, np.sqrt(objects / np.median(objects[objects > 0])))
    # Rounded once for the whole run, so that all epochs are equally long.
    counts = factors + np.random.default_rng(seed).random(len(factors))
    return np.repeat(np.arange(len(annotations)), counts.astype(int))
