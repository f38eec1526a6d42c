"""A run's folder: its lock, its log and its record. Only the first rank reads or writes there."""

import errno
import fcntl
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import msgspec
import yaml

from frcnn.config.run import Request, RunConfig
from frcnn.config.section import Tree, nest, to_flat, updated
from frcnn.errors import UserError
from frcnn.files import write_atomically
from frcnn.model_file import FORMAT_VERSION

log = logging.getLogger(__name__)

RECORD, STATE, CONFIG = "run.json", "resume.safetensors", "config.yaml"
BEST, LAST = "best.safetensors", "last.safetensors"
_RESULTS = (
    *(BEST, LAST, STATE, CONFIG, "tensorboard/events.*"),
    *("metrics.json", "detections.json", "analysis.json", "report.html"),
)
# These change how the work is done, not what is learnt, so they may differ when a run continues.
FREE_KEYS = (
    "data.root",
    "data.workers",
    "device",
    "precision",
    "compile",
    "scorer",
    "train.micro_batch",
    "train.save_minutes",
    "train.log_steps",
    "train.max_bad_steps",
)


class Record(msgspec.Struct):
    """run.json: what the run is, and where it ran."""

    asked: Tree  # the keys that were given
    config: RunConfig  # all keys, as resolved
    labels: dict[str, str]  # the fingerprint of the training and the validation split
    starts: list[Tree] = []  # versions, commit and hardware, for each time that it was started
    finished: bool = False
    format_version: int = FORMAT_VERSION


@contextmanager
def claimed(folder: Path) -> Iterator[Record | None]:
    """Hold the folder's lock, and copy the log into it. Yields the run to continue, if any."""
    if not (folder / RECORD).exists():
        _require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        record = _read_record(folder)
        finished = record is not None and record.finished
        # Where nothing was learnt yet, a corrected command may start afresh.
        begun = finished or (folder / STATE).exists() or (folder / LAST).exists()
        with nullcontext() if finished else _logging_to(folder / "train.log"):
            yield record if begun else None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with (folder / ".lock").open("a") as lock:
        try:
            # Unlike flock, this lock is not inherited by loader workers, so it dies with us.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(
                    f"Another job is writing to {folder}. Choose another output."
                ) from None
            log.warning(
                "%s cannot be locked (%s): start only one job in it.", folder, error.strerror
            )
        yield


@contextmanager
def _logging_to(file: Path) -> Iterator[None]:
    handler = _LogFile(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("frcnn").addHandler(handler)
    try:
        yield
    except Exception as error:
        text = f"Error: {error}" if isinstance(error, UserError) else traceback.format_exc()
        handler.handle(logging.makeLogRecord({"msg": text}))
        raise
    finally:
        logging.getLogger("frcnn").removeHandler(handler)
        with suppress(OSError):
            handler.close()


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the next save, and not at every line."""


def _require_unused(folder: Path) -> None:
    if taken := [file for pattern in _RESULTS for file in folder.glob(pattern)]:
        raise UserError(
            f"{taken[0]} exists without a {RECORD}, so {folder} is not a run that can be "
            "continued, and nothing is overwritten. Choose another output."
        )


def _read_record(folder: Path) -> Record | None:
    path = folder / RECORD
    if not path.exists():
        return None
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=Tree)
        if fields.get("format_version") != FORMAT_VERSION:
            raise UserError(f"{path} has a format version that needs a newer frcnn.")
        return msgspec.convert(fields, Record)
    except msgspec.MsgspecError as error:
        raise UserError(f"{path} is damaged ({error}). Choose another output.") from error


def write_record(folder: Path, record: Record) -> None:
    write_atomically(folder / RECORD, msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    settings = nest({k: v for k, v in to_flat(record.config).items() if k != "output"})
    text = yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    write_atomically(folder / CONFIG, text)


class _Dumper(yaml.SafeDumper):
    """Keeps each list on one line."""


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)


def asked_for(request: Request) -> Tree:
    """The keys that were given, as they read after a trip through JSON."""
    return msgspec.json.decode(msgspec.json.encode(request.recipe | request.typed))


def continued(record: Record, request: Request) -> Record:
    """The record under this start's free keys. One that is no longer given has its default."""
    asked, defaults = asked_for(request), to_flat(RunConfig())
    dropped = {key: defaults[key] for key in FREE_KEYS if key in record.asked}
    free = {key: asked[key] for key in FREE_KEYS if key in asked}
    kept = {key: value for key, value in record.asked.items() if key not in FREE_KEYS}
    config = updated(record.config, dropped | free)
    if config.data.root:
        config = updated(config, {"data.root": str(Path(config.data.root).absolute())})
    return msgspec.structs.replace(record, asked=kept | free, config=config)


def require_same_config(folder: Path, record: Record, request: Request) -> None:
    """A run continues under the request that began it, or under its own config.yaml."""
    asked, resolved = asked_for(request), to_flat(record.config)
    changes = [
        f"{key} was {record.asked.get(key, resolved[key])} and is now {asked.get(key, 'not given')}"
        for key in resolved
        if key not in FREE_KEYS
        and asked.get(key, ...) not in (record.asked.get(key, ...), resolved[key])
    ]
    if changes:
        raise UserError(
            f"{folder} holds a run with another config: {'; '.join(changes[:8])}.\n"
            "Give the same keys to continue it, or choose another output."
        )


def require_same_labels(folder: Path, record: Record, labels: dict[str, str]) -> None:
    if changed := [split for split in labels if labels[split] != record.labels.get(split)]:
        raise UserError(
            f"The {' and '.join(changed)} labels are not those that the run in {folder} began "
            f"with. Put them back to continue it.\n{advice_to_start_anew(folder)}"
        )


def advice_to_start_anew(folder: Path) -> str:
    keeping = f"; init={folder / LAST} keeps what was learnt" if (folder / LAST).exists() else ""
    return f"To start anew, choose another output{keeping}."
