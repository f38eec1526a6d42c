"""`train`: from a request to a finished run, or to one that the same command continues."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from frcnn.allocator import keep_freed_memory
from frcnn.annotations import Annotations
from frcnn.config.run import Request, RunConfig
from frcnn.config.section import parse, updated
from frcnn.data.check import require_usable
from frcnn.data.dataset import load_dataset
from frcnn.data.splits import fingerprint, training_splits
from frcnn.data.synthetic import generated_root
from frcnn.devices import has_fast_bf16, usable_cores
from frcnn.engine import run_dir
from frcnn.engine.distributed import Ranks, join_job
from frcnn.engine.loop import Trainer
from frcnn.engine.provenance import provenance
from frcnn.errors import UserError
from frcnn.fine_tuning import transfer
from frcnn.model_file import StoredModel
from frcnn.models.detector import Detector
from frcnn.recipe.fit import Machine
from frcnn.recipe.resolve import resolve
from frcnn.signals import noting_stop_signals
from frcnn.torchvision_models import open_model

log = logging.getLogger(__name__)


def train(request: Request) -> int:
    """Returns the exit status: 0, or 128 + the number of the signal that stopped the run."""
    keep_freed_memory()
    given = parse(RunConfig, request.recipe | request.typed)
    ranks = join_job(given.device)
    output, command = ranks.from_first((request.output, request.command))
    request = replace(request, output=output, command=command)
    try:
        with run_dir.claimed(Path(output)) if ranks.is_first else nullcontext():
            return _run(request, given, ranks)
    except OSError as error:
        where = error.filename or output
        raise UserError(f"Cannot use {where}: {error.strerror or error}.") from error


def _run(request: Request, given: RunConfig, ranks: Ranks) -> int:
    folder = Path(request.output)
    record = ranks.from_first(run_dir.read_record(folder) if ranks.is_first else None)
    has_state = ranks.from_first((folder / run_dir.STATE).exists())
    if record and not (has_state or record.finished or (folder / run_dir.LAST).exists()):
        record = None  # nothing was learnt yet, so a corrected command may start afresh
    if record:
        run_dir.require_same_config(folder, record, request)
    splits, labels = _read_splits(request, given)
    if record:
        run_dir.require_same_labels(folder, record, labels)
        if record.finished:
            log.info("The run in %s is finished already; there is nothing to do.", folder)
            return 0
    start = open_model(given.init) if given.init and not has_state else None
    if record:
        free = {k: v for k, v in (request.recipe | request.typed).items() if k in run_dir.FREE_KEYS}
        record.config = updated(record.config, free)
    else:
        config = resolve(request, *splits, _machine(ranks), start.card.model if start else None)
        record = run_dir.Record(run_dir.asked_for(request), ranks.from_first(config), labels)
    config = record.config
    if config.train.batch_size < ranks.count:
        raise UserError(f"train.batch_size counts all ranks, so it must be {ranks.count} or more.")
    record.starts.append(provenance(ranks, config.seed, request.command))
    log.info("Training on %s, writing to %s", record.starts[-1]["hardware"]["device"], folder)

    detector = _build_detector(config, splits[0], start, fresh=not has_state)
    with noting_stop_signals() as stop:
        trainer = Trainer(request, record, detector, splits, ranks, stop)
        if trainer.run():
            log.info("Finished. The model is %s", folder / run_dir.BEST)
            return 0
        log.info("Stopped at step %d. To continue:\n%s", trainer.progress.step, request.command)
        return 128 + ranks.largest(stop.signal)[0]


def _read_splits(
    request: Request, given: RunConfig
) -> tuple[tuple[Annotations, Annotations | None], dict[str, str]]:
    """The training and validation splits, checked, and the fingerprints of their labels."""
    dataset = load_dataset(given.data.root or generated_root())
    from_recipe = [key for key in ("train", "val") if f"data.{key}" not in request.typed]
    train, val = training_splits(dataset, given.data, from_recipe)
    # Taken before unreadable pictures are left out, so that one going bad does not bar a resume.
    labels = {"training": fingerprint(train), "validation": fingerprint(val) if val else ""}
    train, *rest = require_usable(dataset, train, *([val] if val else []), skip_unreadable=True)
    val = next(iter(rest), None)
    if train.ignore.all():
        raise UserError(f"The split {train.name} has no objects to learn. Run `frcnn check` on it.")
    log.info(
        "%d pictures with %d objects of %d classes to train on, %d pictures to validate on.",
        *(len(train), len(train.boxes), len(train.classes), len(val or ())),
    )
    return (train, val), labels


def _machine(ranks: Ranks) -> Machine:
    on_gpu = ranks.device.type == "cuda"
    return Machine(on_gpu, usable_cores(), ranks.count, has_fast_bf16(ranks.device))


def _build_detector(
    config: RunConfig, train: Annotations, start: StoredModel | None, fresh: bool
) -> Detector:
    """The same on every rank, since all draw their first weights from one seed."""
    torch.manual_seed(config.seed)
    pretrained = fresh and start is None and config.model.backbone.pretrained
    detector = Detector(config.model, len(train.classes), pretrained)
    if start is not None:
        log.info("%s", transfer(start, detector, train.classes))
    return detector
