"""`train`: from a request to a finished run, or to one that the same command continues."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from frcnn.allocator import keep_freed_memory
from frcnn.annotations import Annotations
from frcnn.config.run import Request, RunConfig
from frcnn.config.section import parse
from frcnn.data.check import require_usable
from frcnn.data.dataset import load_dataset
from frcnn.data.splits import fingerprint, training_splits
from frcnn.data.synthetic import generated_root
from frcnn.devices import has_fast_bf16, usable_cores
from frcnn.engine import run_dir
from frcnn.engine.distributed import Ranks, failing_as, join_job
from frcnn.engine.loop import Trainer
from frcnn.engine.provenance import provenance
from frcnn.errors import UserError
from frcnn.fine_tuning import transfer
from frcnn.model_file import StoredModel
from frcnn.models.detector import Detector
from frcnn.recipe.resolve import resolve
from frcnn.recipe.tiers import Machine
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
    claim = run_dir.claimed(Path(output)) if ranks.is_first else nullcontext()
    with failing_as(ranks), _explained(output), claim as record:
        return _run(request, given, ranks, ranks.from_first(record))


@contextmanager
def _explained(output: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = error.filename or output
        raise UserError(f"Cannot use {where}: {error.strerror or error}.") from error
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The model does not fit the device's free memory: {error}\nChoose a smaller "
            "backbone, or lower model.input.short_side."
        ) from error


def _run(request: Request, given: RunConfig, ranks: Ranks, record: run_dir.Record | None) -> int:
    folder = Path(request.output)
    has_state = ranks.from_first(record is not None and (folder / run_dir.STATE).exists())
    if record:
        run_dir.require_same_config(folder, record, request)
    splits, labels = _read_splits(request, given)
    usable = [fingerprint(split) for split in splits if split]
    if ranks.from_first(usable) != usable:
        raise UserError("data.root holds other labels or pictures here than on the first rank.")
    if record:
        run_dir.require_same_labels(folder, record, labels)
        if record.finished:
            log.info("The run in %s is finished already; there is nothing to do.", folder)
            return 0
    start = open_model(given.init) if given.init and not has_state else None
    if record:
        record = run_dir.continued(record, request)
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
        else:
            step = trainer.progress.step
            log.info("Stopped at step %d. To continue:\n%s", step, request.command)
        # A signal that came too late to stop this run still ends the sweep.
        (signal,) = ranks.largest(stop.signal)
        return 128 + signal if signal else 0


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
    torch.manual_seed(config.seed)
    pretrained = fresh and start is None and config.model.backbone.pretrained
    detector = Detector(config.model, len(train.classes), pretrained)
    if start is not None:
        log.info("%s", transfer(start, detector, train.classes))
    return detector
