"""Running a model over a split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from frcnn.annotations import Annotations, Results
from frcnn.data.batch_plan import BatchOrder, evaluation_orders
from frcnn.data.loader import Batch, loading, make_batch
from frcnn.data.transforms import Sample
from frcnn.devices import autocast, is_out_of_memory, moved
from frcnn.engine.distributed import Ranks
from frcnn.engine.tracing import Tracer
from frcnn.errors import UserError
from frcnn.metrics.funnel import Trace
from frcnn.models.detector import Detector
from frcnn.ops.resize import rescale_boxes
from frcnn.report.terminal import progress
from frcnn.structures import Detections

MOST_IMAGES = 16  # in a batch
MOST_PIXELS = {"cpu": 600_000, "cuda": 9_000_000}
LOSS_EVERY = 4  # the validation loss is taken on every fourth batch, as it costs a second pass


class _Found(NamedTuple):
    """What one picture gave, in its original pixels."""

    image: int
    detections: Results
    proposals: Results
    trace: Trace
    loss: float | None


@dataclass(frozen=True)
class Outputs:
    detections: Results
    proposals: Results
    trace: Trace
    loss: float | None


class Evaluator:
    """`classes` are the model's. They are joined to the split's by name."""

    def __init__(
        self,
        detector: Detector,
        classes: Sequence[str],
        ranks: Ranks,
        precision: str = "auto",
        workers: int = 0,
    ) -> None:
        self.detector = detector.to(ranks.device).eval()
        self.classes = classes
        self.ranks = ranks
        self.precision = precision
        self.workers = workers
        self.tracer = Tracer(detector.config)

    def orders(self, split: Annotations) -> list[BatchOrder]:
        """Ranks take whole batches of these, so that their number changes no result."""
        as_model = replace(split, labels=_indices(split.classes, self.classes)[split.labels])
        pixels = MOST_PIXELS[self.ranks.device.type]
        return list(evaluation_orders(as_model, self.detector.config.input, MOST_IMAGES, pixels))

    def run(
        self, split: Annotations, with_loss: bool = False, stop: Callable[[], int] = lambda: 0
    ) -> Outputs | None:
        """The outputs, on the first rank. None on the others, and on all if one was stopped."""
        mine = list(enumerate(self.orders(split)))[self.ranks.rank :: self.ranks.count]
        orders, found = [order for _, order in mine], []
        pin, total = self.ranks.device.type == "cuda", sum(len(o.samples) for o in orders)
        with (
            loading(orders, min(self.workers, len(orders) // 2), pin) as batches,
            progress(f"Scoring {split.name}", total, show=self.ranks.is_first) as bar,
        ):
            for (number, order), batch in zip(mine, batches, strict=True):
                if stop():
                    break
                loss_due = with_loss and number % LOSS_EVERY == 0
                found += self._look_within_memory(split, order, batch, loss_due)
                bar.advance(len(order.samples))
        (stopped,) = self.ranks.largest(stop())
        shares = [] if stopped else self.ranks.to_first(found)
        return _joined([image for share in shares for image in share]) if shares else None

    def _look_within_memory(
        self, split: Annotations, order: BatchOrder, batch: Batch, with_loss: bool
    ) -> list[_Found]:
        """`look`, at half of the pictures at a time for as long as memory runs out."""
        try:
            return self.look(split, order, batch, with_loss)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        samples, middle = order.samples, len(order.samples) // 2
        if not middle:
            raise UserError(
                f"Out of memory scoring {samples[0].file} alone. Lower model.input.short_side or "
                "model.rpn.test_top_n."
            )
        halves = (replace(order, samples=half) for half in (samples[:middle], samples[middle:]))
        return [
            found
            for half in halves
            for found in self._look_within_memory(split, half, make_batch(half), with_loss)
        ]

    @torch.no_grad()
    def look(
        self, split: Annotations, order: BatchOrder, batch: Batch, with_loss: bool
    ) -> list[_Found]:
        if batch.problems:
            raise UserError(f"{batch.problems[0]}\nA score needs every picture of {split.name}.")
        device, count = self.ranks.device, len(order.samples)
        images, truth = moved(batch.images, device), moved(batch.truth, device)
        losses: list[float | None] = [None] * count
        with autocast(device, self.precision):
            stages = self.detector.stages(images)
            if with_loss:
                terms, _ = self.detector.losses(images, truth, batch.seeds.to(device), stages.first)
                losses = torch.stack(list(terms.values())).sum(0).tolist()
        traces = self.tracer(stages, images.sizes, truth)
        to_split = _indices(self.classes, split.classes)
        detections = _results(stages.detections, order.samples, to_split)
        proposals = _results(stages.first.proposals, order.samples, np.zeros(1, np.int64))
        return [
            _Found(sample.image, detected, proposed, _all_rows(trace, sample, split), loss)
            for sample, detected, proposed, trace, loss in zip(
                order.samples, detections, proposals, traces, losses, strict=True
            )
        ]


def _indices(names: Sequence[str], among: Sequence[str]) -> np.ndarray:
    """Where each of `names` stands in `among`, or -1."""
    index = {name: number for number, name in enumerate(among)}
    return np.array([index.get(name, -1) for name in names], np.int64)


def _results(found: Detections, samples: list[Sample], classes: np.ndarray) -> list[Results]:
    """For each picture, its valid slots of the classes that the split knows."""
    sizes, frames = (
        torch.tensor([getattr(s.view, key) for s in samples]) for key in ("size", "frame")
    )
    original: Tensor = rescale_boxes(found.boxes.cpu(), sizes, frames)
    boxes, scores, labels, valid = (part.cpu().numpy() for part in (original, *found[1:]))
    labels = classes[labels]
    return [
        Results(np.full(kept.sum(), sample.image), boxes[n, kept], scores[n, kept], labels[n, kept])
        for n, (sample, kept) in enumerate(zip(samples, valid & (labels >= 0), strict=True))
    ]


def _all_rows(trace: Trace, sample: Sample, split: Annotations) -> Trace:
    """With a row of zeros for each box that has no area: it is lost at the first stage."""
    rows = split.rows(sample.image)
    whole = Trace._make(np.zeros((rows.stop - rows.start, *c.shape[1:]), c.dtype) for c in trace)
    for column, values in zip(whole, trace, strict=True):
        column[sample.rows - rows.start] = values
    return whole


def _joined(found: list[_Found]) -> Outputs:
    _, detections, proposals, traces, losses = zip(
        *sorted(found, key=lambda f: f.image), strict=True
    )
    taken = [loss for loss in losses if loss is not None]
    return Outputs(
        _concatenated(detections),
        _concatenated(proposals),
        Trace.join(traces),
        float(np.mean(taken)) if taken else None,
    )


def _concatenated(parts: Sequence[Results]) -> Results:
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return Results(*(np.concatenate(column) for column in columns))
