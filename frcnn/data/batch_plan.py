"""Which pictures each step sees, and how: a pure function of the seed and the step.

Nothing is carried from step to step, so a run resumes anywhere, on any number of ranks or workers.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from frcnn.annotations import Annotations
from frcnn.config.model import InputConfig
from frcnn.config.run import RunConfig
from frcnn.data.repeat_sampling import epoch_images
from frcnn.data.transforms import Sample, Size, make_sample, plain_view, random_view

_ORDER, _VIEW = 1, 2  # random streams
CROWDED_BATCHES = 0.1  # with fixed shapes, at most this share needs more than the usual slots


@dataclass(frozen=True)
class BatchOrder:
    """All that a worker needs to make one rank's batch."""

    samples: list[Sample]
    canvas: Size
    object_slots: int
    has_ignore: bool


class TrainingPlan:
    def __init__(self, annotations: Annotations, config: RunConfig) -> None:
        self.annotations = annotations
        self.config = config
        self.images = epoch_images(annotations, config.augment, config.seed)
        self.steps_per_epoch = -(-len(self.images) // config.train.batch_size)
        self.has_ignore = bool(annotations.ignore.any() or config.augment.ignore_cut)
        self.rarity = ~annotations.ignore / np.bincount(annotations.labels)[annotations.labels]
        fixed = config.compile if config.train.fixed_shapes is None else config.train.fixed_shapes
        self.shapes = FixedShapes(annotations, config) if fixed else None
        self._epoch = 0, self._epoch_batches(0)

    def images_at(self, step: int) -> list[int]:
        """The global batch of a step, counted from 0."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        if self._epoch[0] != epoch:
            self._epoch = epoch, self._epoch_batches(epoch)
        return self._epoch[1][batch].tolist()

    def order(self, step: int, share: slice = slice(None)) -> BatchOrder:
        """One rank's share of a step. The canvas suits the global batch, however it is shared."""
        config, annotations = self.config, self.annotations
        choices = []
        for position, image in enumerate(self.images_at(step)):
            rng = np.random.default_rng([config.seed, _VIEW, step, position])
            frame, focus = _frame(annotations, image), self._focus(image, rng)
            view = random_view(frame, config.model.input, config.augment, rng, focus)
            choices.append((image, view, int(rng.integers(2**31))))
        height, width = np.max([view.size for _, view, _ in choices], 0).tolist()
        canvas = config.model.input.canvas(height, width)
        cuts = config.augment.min_visible, config.augment.ignore_cut
        samples = [make_sample(annotations, *choice, *cuts) for choice in choices[share]]
        slots = _object_slots(samples)
        if self.shapes:
            canvas, slots = self.shapes.canvas(canvas), self.shapes.object_slots(slots)
        return BatchOrder(samples, canvas, slots, self.has_ignore)

    def _focus(self, image: int, rng: np.random.Generator) -> NDArray[np.float64] | None:
        """The box that a crop is to show, if any: chance seldom finds a small, rare object."""
        rows = self.annotations.rows(image)
        weights = self.rarity[rows]
        if not weights.any() or rng.random() >= self.config.augment.focus:
            return None
        return rng.choice(self.annotations.boxes[rows], p=weights / weights.sum())

    def _epoch_batches(self, epoch: int) -> NDArray[np.int64]:
        """[steps, batch] wide pictures go with wide and tall with tall, which spares padding."""
        rng = np.random.default_rng([self.config.seed, _ORDER, epoch])
        size = self.config.train.batch_size
        images = rng.permutation(self.images)
        # The last batch is filled up with pictures that this epoch has shown already.
        images = np.resize(images, self.steps_per_epoch * size)
        heights, widths = self.annotations.sizes[images].T
        grouped = images[np.argsort(heights > widths, kind="stable")]
        return rng.permutation(grouped.reshape(-1, size))


class FixedShapes:
    """At most five canvases and two numbers of object slots, for compiled graphs."""

    def __init__(self, annotations: Annotations, config: RunConfig) -> None:
        augment, size = config.augment, config.model.input
        sides = np.sort(annotations.sizes, 1)
        short_side = max(augment.short_sides or (size.short_side,))
        scales = np.minimum(
            short_side / sides[:, 0], (augment.long_side or size.long_side) / sides[:, 1]
        )
        largest = np.ceil((sides * scales[:, None]).max(0) * max(augment.scale_range) - 1e-6)
        if augment.crop:
            largest = np.minimum(largest, sorted(augment.crop))
        short, long = size.canvas(*largest.astype(int).tolist())
        _, middle = size.canvas(short, (short + long) // 2)
        wide = [(short, middle), (short, long)]
        self.canvases = [*wide, *((b, a) for a, b in wide), (long, long)]
        counts = np.diff(annotations.offsets).clip(1)
        self.most_objects = int(counts.max())
        rarely = 1 - CROWDED_BATCHES / config.train.batch_size
        usual = int(np.quantile(counts, rarely, method="higher"))
        # A second number of slots costs a graph for each canvas, so it must save half.
        self.usual_objects = usual if 2 * usual <= self.most_objects else self.most_objects

    def canvas(self, needed: Size) -> Size:
        fitting = [c for c in self.canvases if c[0] >= needed[0] and c[1] >= needed[1]]
        return min(fitting, key=lambda canvas: canvas[0] * canvas[1])

    def object_slots(self, needed: int) -> int:
        return self.usual_objects if needed <= self.usual_objects else self.most_objects


def evaluation_orders(
    annotations: Annotations, config: InputConfig, most_images: int, most_pixels: int
) -> Iterator[BatchOrder]:
    """Each picture once. Only equal canvases share a batch, so no picture affects another."""
    has_ignore = bool(annotations.ignore.any())
    by_canvas = defaultdict(list)
    for image in range(len(annotations)):
        view = plain_view(_frame(annotations, image), config)
        by_canvas[config.canvas(*view.size)].append((image, view))
    for canvas, members in by_canvas.items():
        size = max(1, min(most_images, most_pixels // (canvas[0] * canvas[1])))
        for first in range(0, len(members), size):
            samples = [
                make_sample(annotations, i, v, seed=i) for i, v in members[first : first + size]
            ]
            yield BatchOrder(samples, canvas, _object_slots(samples), has_ignore)


def _frame(annotations: Annotations, image: int) -> Size:
    height, width = annotations.sizes[image].tolist()
    return height, width


def _object_slots(samples: list[Sample]) -> int:
    return max(1, *(len(sample.boxes) for sample in samples))
