"""Validation during a run, the model files that come of it, and the final report."""

import copy
import logging
import math
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from frcnn.annotations import Annotations
from frcnn.config.run import RunConfig
from frcnn.data.batch_plan import evaluation_orders
from frcnn.data.loader import make_batch
from frcnn.data.marks import picture_marks
from frcnn.data.splits import HELD_OUT, subset
from frcnn.engine.board import Board
from frcnn.engine.distributed import Ranks
from frcnn.engine.evaluate import Evaluator, Outputs
from frcnn.engine.resume import Progress
from frcnn.engine.run_dir import BEST, LAST
from frcnn.metrics.scoring import proposal_recall, score
from frcnn.metrics.thresholds import choose_thresholds
from frcnn.model_file import ModelCard, Origin, StoredModel, describe, read_model, write_model
from frcnn.models.detector import Detector
from frcnn.report.evaluation import write_evaluation

log = logging.getLogger(__name__)

MOST_CLASS_CURVES = 100


class Validation:
    """It works on a copy of the model, so that it cannot change any later step."""

    def __init__(
        self,
        detector: Detector,
        splits: tuple[Annotations, Annotations | None],
        config: RunConfig,
        ranks: Ranks,
        folder: Path,
        workers: int,
    ) -> None:
        self.train, self.whole_split = splits
        self.config = config
        self.ranks = ranks
        self.folder = folder
        self.detector = copy.deepcopy(detector).requires_grad_(False)
        self.evaluator = Evaluator(self.detector, self.train.classes, ranks, workers=workers)
        self.marks = picture_marks(self.train.files) if ranks.is_first else ()
        self.best: Outputs | None = None

    def split(self, most: int | None) -> Annotations | None:
        whole = self.whole_split
        if whole is None or most is None or most >= len(whole):
            return whole
        return subset(whole, [n * len(whole) // most for n in range(most)])

    def run(
        self,
        weights: dict[str, Tensor],
        split: Annotations | None,
        progress: Progress,
        stop: Callable[[], int],
    ) -> dict[str, float] | None:
        """Score `weights` and write the model files. Returns the figures, or None if stopped."""
        self.detector.load_state_dict(weights)
        outputs = self.evaluator.run(split, True, stop) if split else None
        if self.ranks.largest(split is not None and outputs is None and self.ranks.is_first)[0]:
            return None
        figures, thresholds = {}, None
        if split and outputs:
            figures = self._figures(split, outputs)
            thresholds = choose_thresholds(split, outputs.detections)
        ap = figures.get("val/AP", 0.0)
        # On a tie the later model wins: it has trained for longer.
        is_best = self.ranks.from_first(self.config.train.keep == "last" or ap >= progress.best_ap)
        if self.ranks.is_first:
            model = StoredModel(self._card(thresholds, progress.step), self.detector.state_dict())
            for name in (LAST, BEST) if is_best else (LAST,):
                write_model(self.folder / name, model)
        if is_best:
            progress.best_step, progress.best_ap, self.best = progress.step, ap, outputs
        progress.validated = progress.step
        if figures:
            shown = (
                f"{tag[4:]} {value:.3f}" for tag, value in figures.items() if tag[:4] == "val/"
            )
            log.info(
                "Step %d validation: %s%s", progress.step, ", ".join(shown), " (best)" * is_best
            )
        return figures

    def draw(self, board: Board, step: int) -> None:
        split = self.whole_split or self.train
        has_objects = split.offsets[1:] > split.offsets[:-1]
        one = subset(split, [int(has_objects.argmax())])
        order = next(evaluation_orders(one, self.detector.config.input, 1, 1))
        board.pictures(step, self.detector, make_batch(order), self.train.classes)

    def report(
        self, split: Annotations | None, progress: Progress, stop: Callable[[], int]
    ) -> bool:
        """Write all that `evaluate` writes, for the best model. Returns False if stopped."""
        if split is None:
            log.info("There is no validation split, so there is no report.")
            return True
        if self.ranks.from_first(self.best is None):  # it was validated before a restart
            if self.ranks.is_first:
                self.detector.load_state_dict(read_model(self.folder / BEST).weights)
            self.ranks.copy_from_first_(list(self.detector.state_dict().values()))
            self.best = self.evaluator.run(split, stop=stop)
        if self.best is not None:
            write_evaluation(
                self.folder,
                split,
                self.best.detections,
                proposals=self.best.proposals,
                trace=self.best.trace,
                model_config=self.detector.config,
                curves=progress.curves,
                title=f"{self.folder.name}, step {progress.best_step}",
                scorer=self.config.scorer,
            )
        return self.ranks.from_first(self.best is not None)

    def _figures(self, split: Annotations, outputs: Outputs) -> dict[str, float]:
        scores = score(split, outputs.detections, self.config.scorer)
        figures = {
            "val/AP": scores["coco"]["AP"],
            "val/AP50": scores["coco"]["AP50"],
            "val/proposal_AR100": proposal_recall(split, outputs.proposals)["AR100"],
            "val/loss": outputs.loss,
        }
        if len(split.classes) <= MOST_CLASS_CURVES:
            figures |= {
                f"val_class_AP/{name}": own["AP"] for name, own in scores["per_class"].items()
            }
        return {tag: v for tag, v in figures.items() if v is not None and math.isfinite(v)}

    def _card(self, thresholds: tuple[float, ...] | None, step: int) -> ModelCard:
        data, train = self.config.data, self.train
        was_held_out = self.whole_split is not None and self.whole_split.name == HELD_OUT
        origin = Origin(
            step, self.marks, data.train, data.val, data.holdout if was_held_out else None
        )
        return ModelCard(
            describe(self.detector), train.classes, train.class_ids, thresholds, origin
        )
