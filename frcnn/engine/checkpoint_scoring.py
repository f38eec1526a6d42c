"""`evaluate checkpoint=`: score a model file on a split."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from frcnn.allocator import keep_freed_memory
from frcnn.annotations import Annotations
from frcnn.config.run import DataConfig, Scorer
from frcnn.data.check import require_usable
from frcnn.data.dataset import load_dataset
from frcnn.data.marks import shows_marks
from frcnn.data.problems import listed
from frcnn.data.splits import evaluation_split
from frcnn.data.synthetic import generated_root
from frcnn.engine.distributed import failing_as, join_job
from frcnn.engine.evaluate import Evaluator
from frcnn.errors import UserError
from frcnn.model_file import ModelCard
from frcnn.recipe.density import room_for_objects
from frcnn.report.evaluation import write_evaluation
from frcnn.torchvision_models import open_model

log = logging.getLogger(__name__)


def evaluate_checkpoint(
    source: str,
    data: DataConfig,
    split_name: str | None,
    output: Path,
    overrides: Mapping[str, Any],
    device: str = "auto",
    precision: str = "auto",
    scorer: Scorer = "fast",
) -> None:
    """`overrides` are dotted keys under `model`."""
    keep_freed_memory()
    ranks = join_job(device)
    stored = open_model(source)
    split = _choose_split(stored.card, data, split_name)
    _compare_classes(stored.card, split, source)
    room = room_for_objects(stored.card.model, split)
    room = {key: value for key, value in room.items() if key not in overrides}
    for key, value in room.items():
        log.info("model.%s=%d, since a picture holds that many objects or nearly.", key, value)
    detector = stored.build(room | dict(overrides))
    workers = ranks.workers(data.workers)
    with failing_as(ranks):
        outputs = Evaluator(detector, stored.card.classes, ranks, precision, workers).run(split)
    if outputs is not None:
        write_evaluation(
            output,
            split,
            outputs.detections,
            proposals=outputs.proposals,
            trace=outputs.trace,
            model_config=detector.config,
            title=Path(source).name,
            scorer=scorer,
        )


def _choose_split(card: ModelCard, data: DataConfig, name: str | None) -> Annotations:
    """On the data that the model was trained on, `val` is what that run validated on."""
    origin, wanted = card.origin, name or data.val or "val"
    needs_all = bool(origin.held_out or origin.val_split)
    dataset = load_dataset(data.root or generated_root(), splits=None if needs_all else [wanted])
    held_out = None
    files = (file for split in dataset.splits.values() for file in split.files)
    if needs_all and shows_marks(files, origin.pictures):
        train, val = (
            given or (stored if stored and dataset.has(stored) else None)
            for given, stored in ((data.train, origin.train_split), (data.val, origin.val_split))
        )
        data, held_out = msgspec.structs.replace(data, train=train, val=val), origin.held_out
    (split,) = require_usable(dataset, evaluation_split(dataset, name, data, held_out))
    return split


def _compare_classes(card: ModelCard, split: Annotations, source: str) -> None:
    labelled = [split.classes[label] for label in sorted(set(split.labels.tolist()))]
    unknown = [name for name in labelled if name not in card.classes]
    if labelled and unknown == labelled:
        raise UserError(
            f"{source} knows {listed(card.classes, 8)}, but {split.name} is labelled with "
            f"{listed(labelled, 8)}. Classes are joined by name: check data.root, or give "
            "`frcnn convert` its classes=[...]."
        )
    if unknown:
        log.warning("The model does not know %s; those classes score 0.", listed(unknown, 8))
