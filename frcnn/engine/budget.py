"""Fitting a run into `train.minutes`.

A rehearsal gives a first step count, and with it the warm-up. The rate then holds level for a
fifth of the run, so those steps do not depend on the count, and their pace fixes it. Should the
machine then change its speed, the count is corrected. config.yaml notes each correction, and so
repeats the run exactly, with no clock involved.
"""

import logging
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from frcnn.annotations import Annotations
from frcnn.config.run import RunConfig, TrainConfig
from frcnn.config.section import Tree
from frcnn.data.batch_plan import BatchOrder, TrainingPlan
from frcnn.data.loader import make_batch
from frcnn.engine.schedule import validations_passed
from frcnn.engine.step import TrainingStep
from frcnn.engine.validation import Validation

log = logging.getLogger(__name__)

HOLD_SHARE = 0.2
CHECK_SHARE = 0.1  # of the steps, between two looks at the pace
TOLERANCE = 0.03  # of the time; a run that is heading to end nearer than this is left alone
STEPS_TO_MEET_SHAPES = 200
MOST_FOR_REHEARSAL = 0.5  # of the time
VALIDATION_SHARE = 0.05  # of the time, for all validations together, unless one takes more
MOST_FOR_ONE_VALIDATION = 0.2
REPORT_SECONDS = 1.5  # writing the report and leaving the process
SAVE_BYTES_PER_SECOND = 60e6  # of weights; the state and two model files are six times as much


class Budget:
    def __init__(self, minutes: float, elapsed: Callable[[], float]) -> None:
        self.seconds = 60 * minutes
        self.elapsed = elapsed
        self.step_ends: list[float] = []  # since the last look at the pace, less the pauses
        self.paused = 0.0
        self.validation_seconds: float | None = None  # of the latest, with its saves

    def rehearse(
        self,
        step: TrainingStep,
        plan: TrainingPlan,
        validation: Validation,
        workers: int,
        stop: Callable[[], int],
    ) -> None:
        """Time a step, its loading, and validation, without changing anything."""
        ranks, times = step.ranks, []
        calls = 3 if step.config.compile else 2  # a CUDA graph is recorded in the second
        for order in _an_order_of_each_shape(plan, ranks.share_of(step.config.train.batch_size)):
            times.append(_seconds(partial(step.rehearse, make_batch(order)), ranks.device, calls))
            if any(ranks.largest(stop(), self.elapsed() > MOST_FOR_REHEARSAL * self.seconds)):
                break
        computing = statistics.mean(times)
        loading = _seconds(partial(make_batch, order), ranks.device)
        self.step_seconds = max(computing, loading / workers) if workers else computing + loading
        self.save_seconds = step.optimiser.weights.nbytes / SAVE_BYTES_PER_SECOND
        self.val_images = len(validation.whole_split or ())
        self.image_seconds = _seconds_an_image(validation, validation.split(16))

    def first_estimate(self, config: RunConfig, given: Tree) -> Tree:
        """The step count, and how much validation there is time for."""
        images = min(self.val_images, config.train.val_images or self.val_images)
        affordable = max(16, int(MOST_FOR_ONE_VALIDATION * self.seconds / self.image_seconds))
        changes: Tree = {}
        if images > affordable and "train.val_images" not in given:
            log.warning("There is time to validate on %d of %d pictures.", affordable, images)
            changes["train.val_images"] = images = affordable
        one = images * self.image_seconds + self.save_seconds
        count = config.train.validations
        if "train.validations" not in given:
            count = max(1, min(count, int(VALIDATION_SHARE * self.seconds / one)))
        steps = self._steps_that_fit(self.step_seconds, count * one)
        return changes | {"train.validations": count, "train.steps": max(1, steps)}

    def note_step(self) -> None:
        self.step_ends.append(self.elapsed() - self.paused)

    @contextmanager
    def pause(self, for_validation: bool) -> Iterator[None]:
        start = self.elapsed()
        yield
        seconds = self.elapsed() - start
        self.paused += seconds
        if for_validation:
            self.validation_seconds = seconds

    def fixed_count(self, train: TrainConfig, done: int) -> Tree:
        del self.step_ends[: len(self.step_ends) // 4]  # the first steps meet new shapes
        return {"train.steps": self._count_at_pace(train, done), "train.minutes": None}

    def check_due(self, train: TrainConfig, done: int) -> bool:
        """It goes by steps alone, so that all ranks agree."""
        steps = train.steps or 0
        return len(self.step_ends) > CHECK_SHARE * steps and done < (1 - CHECK_SHARE / 2) * steps

    def correction(self, train: TrainConfig, done: int) -> Tree:
        old, new = train.steps or 0, self._count_at_pace(train, done)
        if abs(new - old) * self.step_seconds <= TOLERANCE * self.seconds:
            return {}
        return {"train.steps": new, "train.corrections": [*train.corrections, (done, old)]}

    def _count_at_pace(self, train: TrainConfig, done: int) -> int:
        ends, self.step_ends = self.step_ends, self.step_ends[-1:]
        if len(ends) > 1:
            self.step_seconds = (ends[-1] - ends[0]) / (len(ends) - 1)
        images = min(self.val_images, train.val_images or self.val_images)
        one = self.validation_seconds or images * self.image_seconds + self.save_seconds
        to_come = train.validations - validations_passed(max(0, done - 1), train)
        return done + max(1, self._steps_that_fit(self.step_seconds, to_come * one))

    def _steps_that_fit(self, step_seconds: float, reserved: float) -> int:
        return int((self.seconds - self.elapsed() - reserved - REPORT_SECONDS) / step_seconds)


def _an_order_of_each_shape(plan: TrainingPlan, share: slice) -> list[BatchOrder]:
    """A fixed shape's first step is slow, and must not be taken for the pace.

    The shapes are the global batch's, so that all ranks rehearse the same ones.
    """
    orders = map(plan.order, range(STEPS_TO_MEET_SHAPES if plan.shapes else 1))
    by_shape = {(order.canvas, order.object_slots): order for order in orders}
    return [replace(order, samples=order.samples[share]) for order in by_shape.values()]


def _seconds_an_image(validation: Validation, few: Annotations | None) -> float:
    if few is None:
        return 1e-9
    evaluator = validation.evaluator
    order = evaluator.orders(few)[0]
    seconds = _seconds(
        lambda: evaluator.look(few, order, make_batch(order), False), evaluator.ranks.device
    )
    return seconds / len(order.samples) / evaluator.ranks.count


def _seconds(work: Callable[[], object], device: torch.device, calls: int = 2) -> float:
    """The time of the last call: the others pay for memory, kernels and compilation."""
    for _ in range(calls):
        start = time.monotonic()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return time.monotonic() - start
