"""One training step: losses and gradients over the global batch, then the update."""

import gc
import logging
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.config.run import RunConfig
from frcnn.data.loader import Batch
from frcnn.devices import autocast, is_out_of_memory, moved, training_precision, tuned_convolutions
from frcnn.engine.compilation import CompiledLosses
from frcnn.engine.distributed import Ranks
from frcnn.engine.optimiser import Optimiser
from frcnn.errors import UserError
from frcnn.models.detector import Detector
from frcnn.models.norms import Norm
from frcnn.recipe.tiers import cpu_images_at_once
from frcnn.structures import GroundTruth, Images

log = logging.getLogger(__name__)

LOSSES = ("rpn_class", "rpn_box", "roi_class", "roi_box")


class StepResult(NamedTuple):
    """Still on the device, and the same on all ranks."""

    terms: dict[str, Tensor]  # [global batch] each: the losses, the counts and "unreadable"
    gradient_norm: Tensor
    updated: Tensor


class TrainingStep:
    def __init__(self, detector: Detector, config: RunConfig, ranks: Ranks) -> None:
        self.detector = detector.to(ranks.device).train()
        self.config = config
        self.ranks = ranks
        self.precision = training_precision(config.precision, ranks.device)
        self.optimiser = Optimiser(detector, config.optim, self.precision)
        self.micro_batch = config.train.micro_batch
        self.synchronised = ranks.synchronise_norms(detector)
        graphs = ranks.device.type == "cuda" and not self.synchronised  # none holds a collective
        self.losses = CompiledLosses(detector, graphs) if config.compile else detector.losses
        if self.synchronised and config.train.batch_size % ranks.count:
            raise UserError(
                f"Synchronised norms need a train.batch_size that {ranks.count} divides."
            )
        norms = [m for m in detector.modules() if isinstance(m, Norm) and m.kind != "frozen"]
        self.statistics = [buffer for norm in norms for buffer in norm.buffers()]

    def __call__(self, batch: Batch, step: int, rate: float) -> StepResult:
        before = self._copy_of_statistics()
        terms = self.gradients(batch)
        losses = torch.stack([terms[name] for name in LOSSES])
        sound = losses.isfinite().all() & (terms["unreadable"] == 0).any()
        norm, updated = self.optimiser.update(step, rate, sound)
        if before is not None:
            self._set_statistics(torch.where(updated, torch.cat(self.statistics), before))
        if dynamic := self.detector.roi_heads.dynamic:
            dynamic.update(step, {name: values.sum() for name, values in terms.items()})
        return StepResult(terms, norm, updated)

    def rehearse(self, batch: Batch) -> None:
        """All the work of a step, with nothing changed."""
        before = self._copy_of_statistics()
        self.gradients(batch)
        self.optimiser.update(0, 0.0, torch.zeros((), dtype=torch.bool, device=self.ranks.device))
        self._set_statistics(before)

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        """Leave the global batch's gradient in every rank's weights, and return its terms."""
        before = self._copy_of_statistics()
        while (terms := self._try_gradients(batch)) is None:
            self._halve_micro_batch(batch)
            self._set_statistics(before)
        if self.ranks.count == 1:
            return terms
        size = self.config.train.batch_size
        table = self.optimiser.weights.new_zeros(len(terms), size)
        table[:, self.ranks.share_of(size)] = torch.stack(list(terms.values()))
        self.ranks.sum_(table)
        self.ranks.sum_(self.optimiser.gradients)
        return dict(zip(terms, table, strict=True))

    def _try_gradients(self, batch: Batch) -> dict[str, Tensor] | None:
        """This rank's share, a micro-batch at a time; None if memory ran out."""
        self.optimiser.gradients.zero_()
        size = self._images_at_once(batch)
        try:
            with tuned_convolutions(self.config.compile):
                parts = [
                    self._accumulate(batch, slice(first, first + size))
                    for first in range(0, len(batch.seeds), size)
                ]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None
        return dict(zip(parts[0][0], torch.cat([table for _, table in parts], 1), strict=True))

    def _accumulate(self, batch: Batch, rows: slice) -> tuple[list[str], Tensor]:
        device = self.ranks.device
        images = moved(Images(*(part[rows] for part in batch.images)), device)
        truth = moved(GroundTruth(*(t if t is None else t[rows] for t in batch.truth)), device)  # type: ignore[arg-type]
        seeds, readable = (t[rows].to(device, non_blocking=True) for t in batch[2:4])
        with autocast(device, self.precision):
            losses, counts = self.losses(images, truth, seeds)
        # Each image weighs 1 / the global batch, whichever rank or micro-batch it is in.
        loss = (torch.stack(list(losses.values())) * readable).sum() / self.config.train.batch_size
        scale = self.optimiser.loss_scale
        (loss if scale is None else loss * scale).backward()
        terms = losses | counts
        table = torch.stack([values.detach().to(loss.dtype) for values in terms.values()])
        return [*terms, "unreadable"], torch.cat([table * readable, ~readable[None]])

    def _images_at_once(self, batch: Batch) -> int:
        images, _, height, width = batch.images.pixels.shape
        if self.micro_batch or self.ranks.device.type != "cpu":
            return min(images, self.micro_batch or images)
        rois = self.config.model.roi.samples
        return min(images, cpu_images_at_once(height * width, rois, bool(self.statistics)))

    def _halve_micro_batch(self, batch: Batch) -> None:
        size = self._images_at_once(batch)
        if self.synchronised:  # the other ranks are waiting inside a norm layer
            raise UserError(f"Out of memory with {size} images at once. Lower train.micro_batch.")
        if size == 1:
            raise UserError(
                "Out of memory with one image at a time. Lower model.input.short_side or "
                "model.roi.samples, set augment.crop, or choose a smaller backbone."
            )
        self.micro_batch = -(-size // 2)
        log.warning("Out of memory: now accumulating over %d images at a time.", self.micro_batch)
        if isinstance(self.losses, CompiledLosses):
            self.losses.forget_graphs()
        gc.collect()
        torch.cuda.empty_cache()

    def _copy_of_statistics(self) -> Tensor | None:
        """A step that is skipped or tried again must leave no trace in live norm layers."""
        return torch.cat(self.statistics) if self.statistics else None

    def _set_statistics(self, values: Tensor | None) -> None:
        if values is not None:
            parts = values.split([len(buffer) for buffer in self.statistics])
            torch._foreach_copy_(self.statistics, parts)

    def weights_to_keep(self) -> dict[str, Tensor]:
        """The model's state, with the weight average in place of the weights if there is one."""
        self.ranks.copy_from_first_(self.statistics)
        average = self.optimiser.average
        state = dict(self.detector.state_dict())
        return state if average is None else state | self.optimiser.by_name(average)
