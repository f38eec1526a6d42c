"""The training loop."""

import itertools
import logging
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from frcnn.annotations import Annotations
from frcnn.config.run import Request
from frcnn.config.section import Tree, updated
from frcnn.data.batch_plan import TrainingPlan
from frcnn.data.loader import Batch, loading, require_shared_memory
from frcnn.engine.board import Board, open_board
from frcnn.engine.budget import HOLD_SHARE, Budget
from frcnn.engine.distributed import Ranks
from frcnn.engine.monitor import Monitor
from frcnn.engine.resume import restore_state, save_state
from frcnn.engine.run_dir import Record, write_record
from frcnn.engine.schedule import learning_rate, place_in_plan, planned_steps, validations_passed
from frcnn.engine.step import TrainingStep
from frcnn.engine.validation import Validation
from frcnn.errors import UserError
from frcnn.models.detector import Detector
from frcnn.recipe.length import warmup_for
from frcnn.report.terminal import Bar, progress
from frcnn.signals import StopRequest

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOG_LINES = 20
CURVE_POINTS = 1000  # of each loss, kept for the report


class Trainer:
    def __init__(
        self,
        request: Request,
        record: Record,
        detector: Detector,
        splits: tuple[Annotations, Annotations | None],
        ranks: Ranks,
        stop: StopRequest,
    ) -> None:
        self.request, self.record, self.ranks, self.stop = request, record, ranks, stop
        self.folder = Path(request.output)
        config = record.config
        self.workers = ranks.workers(config.data.workers)
        self.plan = TrainingPlan(splits[0], config)
        self.share = ranks.share_of(config.train.batch_size)
        require_shared_memory(self.plan.order(0, self.share), self.workers * ranks.count_here)
        self.validation = Validation(detector, splits, config, ranks, self.folder, self.workers)
        self.step = TrainingStep(detector, config, ranks)
        self.progress = restore_state(self.folder, self.step)
        self.clock_start = request.started - self.progress.seconds
        self.monitor = Monitor(self.progress, config.train.max_bad_steps)
        self.board: Board | None = None
        self.budget: Budget | None = None
        self.last_save = self.last_line = time.monotonic()

    @property
    def steps(self) -> int:
        return self.record.config.train.steps or 0

    def run(self) -> bool:
        """Train to the end and write the report. Returns False if a signal stopped it first."""
        if self.record.config.train.minutes:
            self._start_budget(self.record.config.train.minutes)
        self._change({})
        board = open_board(self.folder / "tensorboard", self.progress.step)
        with board if self.ranks.is_first else nullcontext() as self.board:
            self._describe()
            return self._train() and self._finish()

    def _describe(self) -> None:
        if self.board and not self.budget:  # under a budget, the step count may still change
            self.board.describe(self.record.config, self.request.output)

    def _train(self) -> bool:
        state, size = self.progress, self.record.config.train.batch_size
        orders = (self.plan.order(step, self.share) for step in itertools.count(state.step))
        with (
            loading(orders, self.workers, pin=self.ranks.device.type == "cuda") as batches,
            progress(
                "Training", self.steps * size, completed=state.step * size, show=self.ranks.is_first
            ) as bar,
        ):
            self.monitor.restart_clock()
            while self._between_steps(bar):
                if state.step == self.steps:
                    return True
                waiting = time.monotonic()
                batch = next(batches)
                self.monitor.waited += time.monotonic() - waiting
                self._take_step(batch)
                bar.update(completed=state.step * size, total=self.steps * size)
        return False

    def _take_step(self, batch: Batch) -> None:
        step = self.progress.step
        files = [self.plan.annotations.files[image] for image in self.plan.images_at(step)]
        # Some timm backbones drop paths at random, and a resumed run must drop the same ones.
        entropy = [self.record.config.seed, step, self.ranks.rank]
        torch.manual_seed(np.random.SeedSequence(entropy).generate_state(1)[0])
        self.monitor.add(step + 1, files, self.step(batch, step, self._rate(step)))
        self.progress.step += 1

    def _rate(self, step: int) -> float:
        train, optim = self.record.config.train, self.record.config.optim
        return learning_rate(place_in_plan(step, train), planned_steps(train), optim)

    def _validation_due(self) -> bool:
        step, train = self.progress.step, self.record.config.train
        if train.minutes or step <= self.progress.validated:  # no count yet, or done already
            return False
        return validations_passed(step, train) > validations_passed(step - 1, train)

    def _between_steps(self, bar: Bar) -> bool:
        """Log, validate and save, whichever is due. Returns False to stop."""
        state, train = self.progress, self.record.config.train
        if self.budget:
            self._keep_to_budget(self.budget)
        save_due = time.monotonic() - self.last_save >= 60 * train.save_minutes
        stopping, save = self.ranks.largest(self.stop.signal, save_due)
        validate = self._validation_due()
        busy = stopping or save or validate
        if self.monitor.pending and (busy or state.step % train.log_steps == 0):
            self._log(self.monitor.read(), bar)
        if not self.monitor.healthy:  # nothing good may be replaced
            if state.step == self.steps:
                raise self.monitor.failure()
        elif busy:
            with self.budget.pause(validate) if self.budget else nullcontext():
                if validate and not stopping:
                    self._validate()
                self._save()
            (stopping,) = self.ranks.largest(self.stop.signal)
            self.monitor.restart_clock()
        return not stopping

    def _log(self, values: dict[str, float], bar: Bar) -> None:
        step = self.progress.step
        self._record(values | {"optim/learning_rate": self._rate(step - 1)})
        loss = f"loss {values['loss/total']:.3f}" if "loss/total" in values else "skipped"
        bar.update(status=f"step {step}/{self.steps}, {loss}")
        first = step <= self.record.config.train.log_steps
        if first or time.monotonic() - self.last_line >= SECONDS_BETWEEN_LOG_LINES:
            speed = values["speed/images_per_second"]
            minutes = (self.steps - step) * self.record.config.train.batch_size / speed / 60
            log.info(
                "Step %d/%d: %s, %.1f images/s, %.1f min left",
                step,
                self.steps,
                loss,
                speed,
                minutes,
            )
            self.last_line = time.monotonic()

    def _record(self, values: dict[str, float]) -> None:
        step = self.progress.step
        if self.board:
            self.board.scalars(step, values)
        for tag in (tag for tag in values if tag.startswith(("loss/", "val/"))):
            curve = self.progress.curves.setdefault(tag, [])
            if not curve or step - curve[-1][0] >= self.steps / CURVE_POINTS:
                curve.append((step, round(values[tag], 5)))

    def _validate(self) -> None:
        split = self.validation.split(self.record.config.train.val_images)
        weights = self.step.weights_to_keep()
        try:
            figures = self.validation.run(weights, split, self.progress, lambda: self.stop.signal)
        except UserError:
            self._save()  # a fault in validation need not cost any training
            raise
        if figures is not None:
            self._record(figures)
            if self.board:
                self.validation.draw(self.board, self.progress.step)

    def _finish(self) -> bool:
        state = self.progress
        if state.skipped_steps or state.skipped_images:
            log.warning(
                "Skipped in all: %d updates, %d unreadable pictures.",
                state.skipped_steps,
                state.skipped_images,
            )
        split = self.validation.split(self.record.config.train.val_images)
        self.record.finished = self.validation.report(split, state, lambda: self.stop.signal)
        self._change({})
        return self.record.finished

    def _save(self) -> None:
        if self.ranks.is_first:
            self.progress.seconds = self._elapsed()
            save_state(self.folder, self.step, self.progress)
        self.last_save = time.monotonic()

    def _change(self, changes: Tree) -> None:
        """Adopt the first rank's changes to the config, and write the record."""
        self.record.config = updated(self.record.config, self.ranks.from_first(changes))
        if self.ranks.is_first:
            write_record(self.folder, self.record)

    def _elapsed(self) -> float:
        return time.monotonic() - self.clock_start

    def _start_budget(self, minutes: float) -> None:
        self.budget = Budget(minutes, self._elapsed)
        self.budget.rehearse(
            self.step, self.plan, self.validation, self.workers, lambda: self.stop.signal
        )
        if not self.steps:
            config, typed = self.record.config, self.request.typed
            changes = self.budget.first_estimate(config, typed)
            steps = changes["train.steps"]
            warmup = warmup_for(self.request, config, steps, self.plan.steps_per_epoch)
            hold = max(warmup, int(HOLD_SHARE * steps))
            derived = {"optim.warmup_steps": warmup, "optim.hold_steps": hold}
            self._change(changes | {k: v for k, v in derived.items() if k not in typed})

    def _keep_to_budget(self, budget: Budget) -> None:
        """Once the rate has held for long enough, fix the step count, and then watch the pace."""
        config, step = self.record.config, self.progress.step
        budget.note_step()
        if config.train.minutes:
            if step >= min(config.optim.hold_steps, self.steps - 1):
                self._change(budget.fixed_count(config.train, step))
                log.info("At this pace, the time given holds %d steps.", self.steps)
        elif step == self.steps:
            self.budget = None
            self._describe()
        elif budget.check_due(config.train, step):
            self._change(budget.correction(config.train, step))
