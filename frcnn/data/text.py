"""Reading label files, and the numbers and flags in them."""

import os
import re
import unicodedata

import webencodings

from frcnn.data.limits import MAX_TEXT_BYTES
from frcnn.data.problems import BadFile

_CR_TO_LF, _NOT_ASCII = bytes.maketrans(b"\r", b"\n"), bytes([0, *range(128, 256)])
_THOUSANDS_OR_DECIMALS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")
_FLAGS = dict.fromkeys(("", "false", "no", "none", "unspecified"), False) | dict.fromkeys(
    ("true", "yes"), True
)


def read_bytes(path: str, limit: int = MAX_TEXT_BYTES) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise BadFile(path, f"is over the limit of {limit // 2**20:,} MB; split it up.")
            return file.readall()
    except OSError as error:
        raise BadFile(path, f"cannot be read: {error.strerror}.") from error


def read_text(path: str, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        return webencodings.decode(read_bytes(path, limit), "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadFile(path, f"line {line} is not UTF-8 text; save the file as UTF-8.") from error


def read_lines(path: str) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    lines = map(str.strip, read_text(path).splitlines())
    return [(place, line) for place, line in enumerate(lines, 1) if line]


def read_entries(path: str) -> list[str]:
    """The names in a list of pictures."""
    return [line.replace("\\", "/") for _, line in read_lines(path) if not line.startswith("# ")]


def peek(path: str, size: int) -> bytes:
    """The ASCII at the start of a file, to tell what kind it is."""
    try:
        with open(path, "rb") as file:
            return file.read(size).translate(_CR_TO_LF, _NOT_ASCII).lstrip()
    except OSError:
        return b""


def number(text: str) -> float:
    """Takes a decimal comma too. Raises ValueError with a message for the user."""
    if "," in text and _THOUSANDS_OR_DECIMALS.fullmatch(text):
        raise ValueError(f"the comma in {text!r} may mark thousands or decimals; use a point")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a number") from None


def class_name(text: str) -> str:
    """As typed, but differences that cannot be seen do not make two classes."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def flag(text: str) -> bool:
    word = text.strip().lower()
    return _FLAGS[word] if word in _FLAGS else number(word) != 0
