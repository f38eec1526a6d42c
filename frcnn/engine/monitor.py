"""Reading the steps' results, a few at a time so that the device is not kept waiting."""

import logging
import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from frcnn.data.problems import listed
from frcnn.engine.resume import Progress
from frcnn.engine.step import LOSSES, StepResult
from frcnn.errors import UserError

log = logging.getLogger(__name__)

_SAMPLED = ("positive_anchors", "negative_anchors", "positive_rois", "negative_rois")


class _Pending(NamedTuple):
    step: int
    files: list[str]
    result: StepResult


class Monitor:
    """All ranks see the same results, so they all stop together."""

    def __init__(self, progress: Progress, max_bad_steps: int) -> None:
        self.progress = progress
        self.max_bad_steps = max_bad_steps
        self.bad_steps: list[str] = []  # what went wrong in the latest skipped steps in a row
        self.unreadable: set[str] = set()
        self.pending: list[_Pending] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self.since = time.monotonic()
        self.waited = 0.0  # for data

    @property
    def healthy(self) -> bool:
        """One bad batch says nothing of the weights. Two in a row suggest that they are lost."""
        return len(self.bad_steps) < 2

    def add(self, step: int, files: list[str], result: StepResult) -> None:
        self.pending.append(_Pending(step, files, result))

    def read(self) -> dict[str, float]:
        """Means since the last reading, by TensorBoard tag. Raises after too many bad steps."""
        pending, self.pending = self.pending, []
        results = [item.result for item in pending]
        names = list(results[0].terms)
        tables = torch.stack([torch.stack(list(r.terms.values())) for r in results]).cpu().numpy()
        norms = torch.stack([r.gradient_norm for r in results]).cpu().numpy()
        updated = torch.stack([r.updated for r in results]).cpu().numpy()
        for item, table, made in zip(pending, tables, updated, strict=True):
            self._check(item, dict(zip(names, table, strict=True)), made)

        seconds = max(time.monotonic() - self.since, 1e-9)
        values = {
            "speed/images_per_second": len(tables) * tables.shape[2] / seconds,
            "speed/data_wait_share": self.waited / seconds,
        }
        self.restart_clock()
        if updated.any():
            values |= _means(dict(zip(names, tables[updated].mean((0, 2)).tolist(), strict=True)))
            values["optim/gradient_norm"] = float(norms[updated].mean())
        return values

    def failure(self) -> UserError:
        return UserError(
            f"{len(self.bad_steps)} steps in a row could not be used. The first was "
            f"{self.bad_steps[0]}.\nThe last good state and models are intact. Check those "
            "pictures and their labels, or start again with a lower optim.lr or optim.clip_norm=10."
        )

    def _check(self, item: _Pending, terms: dict[str, np.ndarray], updated: bool) -> None:
        unreadable = [item.files[image] for image in np.flatnonzero(terms["unreadable"])]
        self.progress.skipped_images += len(unreadable)
        for file in set(unreadable) - self.unreadable:
            log.warning("Step %d: %s can no longer be read, and is skipped.", item.step, file)
            self.unreadable.add(file)
        if updated:
            self.bad_steps.clear()
            return
        self.progress.skipped_steps += 1
        self.bad_steps.append(f"step {item.step}, where {_cause(item.files, terms)}")
        if len(self.bad_steps) == 1:
            log.warning("Skipped %s.", self.bad_steps[0])
        if len(self.bad_steps) >= self.max_bad_steps:
            raise self.failure()


def _cause(files: list[str], terms: dict[str, np.ndarray]) -> str:
    names = np.array([Path(file).name for file in files])
    if terms["unreadable"].all():
        return f"none of {listed(names.tolist(), 8)} could be read"
    bad = ~np.isfinite([terms[name] for name in LOSSES])
    if not bad.any():
        return f"the gradient was not finite on {listed(names.tolist(), 8)}"
    losses = " and ".join(np.array(LOSSES)[bad.any(1)])
    return f"the loss {losses} was not finite on {listed(names[bad.any(0)].tolist(), 8)}"


def _means(terms: dict[str, float]) -> dict[str, float]:
    values = {f"loss/{name}": terms[name] for name in LOSSES}
    values["loss/total"] = math.fsum(values.values())
    values |= {f"targets/{name}": terms[name] for name in (*_SAMPLED, "objects_without_anchor")}
    if terms["objects"]:
        values["targets/proposal_recall"] = terms["objects_proposed"] / terms["objects"]
    return values
