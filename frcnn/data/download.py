"""Fetching public data sets: resumed if cut off, checked, and moved into place only when whole."""

import hashlib
import logging
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock, Timeout

from frcnn.errors import UserError

log = logging.getLogger(__name__)
Report = Callable[[str, int, int], None]  # what is being done, bytes done, bytes in all
_CHUNK_BYTES = 1 << 20
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Archive:
    url: str
    checksum: str  # algorithm:digest

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class Part:
    """A folder of a data set, and the archives that fill it."""

    folder: str
    landmark: str  # a file in it, which tells it from another folder of the same name
    archives: tuple[Archive, ...]
    wrapper: str = ""  # the archive's own top folder, which is dropped


def download(parts: Sequence[Part], output: Path, report: Report) -> None:
    """Fetch the parts that `output` lacks. No file that is already there is changed."""
    missing = [part for part in parts if not _is_present(part, output)]
    if not missing:
        return
    workshop = output / ".download"
    workshop.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(workshop / "lock", timeout=0):
            for part in missing:
                _install(part, output, workshop, report)
    except Timeout as error:
        raise UserError(f"Another download is writing to {output}. Let it finish.") from error
    with suppress(OSError):
        (workshop / "lock").unlink(missing_ok=True)
        workshop.rmdir()  # stays while it holds the start of another data set


def _is_present(part: Part, output: Path) -> bool:
    folder = output / part.folder
    if (folder / part.landmark).exists():
        log.info("%s is already there.", folder)
        return True
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} exists but has no {part.landmark}. Choose another output.")
    return False


def _install(part: Part, output: Path, workshop: Path, report: Report) -> None:
    files = [_fetch(archive, output, workshop, report) for archive in part.archives]
    unpacked = workshop / "unpacked"
    shutil.rmtree(unpacked, ignore_errors=True)
    try:
        for file in files:
            log.info("Unpacking %s", file.name)
            _unpack(file, unpacked, report)
        (output / part.folder).parent.mkdir(parents=True, exist_ok=True)
        (unpacked / part.wrapper / part.folder).rename(output / part.folder)
    finally:
        shutil.rmtree(unpacked, ignore_errors=True)
    for archive in part.archives:
        (workshop / archive.name).unlink(missing_ok=True)


def _fetch(archive: Archive, output: Path, workshop: Path, report: Report) -> Path:
    """The archive, checked: the user's own copy in `output`, or else a download."""
    file = output / archive.name
    is_users = file.exists()
    if not is_users:
        file = workshop / archive.name
        log.info("Downloading %s", archive.url)
        try:
            _transfer(archive.url, file, report)
        except (OSError, HTTPException) as error:
            raise UserError(
                f"Cannot download {archive.url}: {error}. The same command continues from here. "
                f"Or get the file another way and put it in {output}."
            ) from error
    algorithm, _, expected = archive.checksum.partition(":")
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False))
    if digest.hexdigest() != expected:
        if not is_users:
            file.unlink()
        remedy = "Move it away to have it downloaded." if is_users else "Try again."
        raise UserError(
            f"{file if is_users else archive.url} is damaged or has changed: its {algorithm} "
            f"checksum is {digest.hexdigest()}, not {expected}. {remedy}"
        )
    return file


def _transfer(url: str, file: Path, report: Report) -> None:
    """Complete `file`, asking only for the bytes that it lacks."""
    have = file.stat().st_size if file.exists() else 0
    request = Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urlopen(request, timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        raise
    mode = "ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb"
    with response, file.open(mode) as stream:
        total = stream.tell() + int(response.headers.get("Content-Length", 0))
        while chunk := response.read(_CHUNK_BYTES):
            stream.write(chunk)
            report("Downloading", stream.tell(), total)
        if stream.tell() < total:
            raise ConnectionError(f"cut off after {stream.tell():,} of {total:,} bytes")


def _unpack(file: Path, folder: Path, report: Report) -> None:
    """Write plain files only. With no links, a name alone decides where a file lands."""
    with file.open("rb") as stream:
        total = file.stat().st_size
        members = _zip_members(stream) if file.suffix == ".zip" else _tar_members(stream)
        for name, content in members:
            if content is None or Path(name).anchor or ".." in Path(name).parts:
                raise UserError(f"{file} holds {name}, which is not a plain file inside it.")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with content, (folder / name).open("wb") as copy:
                shutil.copyfileobj(content, copy)
            report("Unpacking", stream.tell(), total)


def _zip_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes] | None]]:
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                yield member.filename, archive.open(member)


def _tar_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes] | None]]:
    with tarfile.open(fileobj=stream) as archive:
        for member in archive:
            if not member.isdir():
                yield member.name, archive.extractfile(member) if member.isfile() else None
