"""The many spellings of train, val and test."""

import os
import re
from collections.abc import Collection
from functools import lru_cache

_SPELLINGS = {
    "trainval": r"train(?:ing)?[_+-]?val(?:id(?:ation)?)?",
    "train": r"train(?:ing)?",
    "val": r"val(?:id(?:ation|ate)?)?|eval(?:uation)?",
    "test": r"test(?:ing)?(?:[_-]?dev)?",
}
_GROUPS = "|".join(f"(?P<{kind}>{spelling})" for kind, spelling in _SPELLINGS.items())
_SPLIT_WORD = re.compile(rf"(?<![a-z])(?:{_GROUPS})(?:set)?(?![a-z])|^dev$")
_YEAR = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
USUAL_ORDER = ("train", "trainval", "val", "test")


@lru_cache(maxsize=4096)
def split_kind(name: str) -> str | None:
    """`valid`, `val2017` and `instances_Val` are all "val". The last such word counts."""
    found = [match.lastgroup or "val" for match in _SPLIT_WORD.finditer(name.lower())]
    return found[-1] if found else None


def usual_names(names: Collection[str]) -> list[str]:
    """`valid` and `val2017` become `val`, unless that would make two splits one."""
    kinds = [split_kind(name) for name in names]
    pairs = zip(names, kinds, strict=True)
    return [kind if kind and kinds.count(kind) == 1 else name for name, kind in pairs]


@lru_cache(maxsize=4096)
def folder_kind(folder: str, base: str) -> str | None:
    """The split that the folders below `base` name: `train_data/valid/images` is "val"."""
    parts = folder.removeprefix(base).split(os.sep)
    return next(filter(None, map(split_kind, [*filter(is_alias, parts), *parts])), None)


def own_kind(folder: str) -> str | None:
    """The split that this very folder is: "val" for `valid`, but None for `test_run`."""
    name = os.path.basename(folder)
    return split_kind(name) if is_alias(name) else None


def year_in(name: str) -> str | None:
    match = _YEAR.search(name)
    return match[0] if match else None


def is_alias(name: str) -> bool:
    """True of `valid` and `val2017`, but not of `val_night` or `2007_val`, which say more."""
    return bool(_SPLIT_WORD.fullmatch(_YEAR.sub("", name.lower()).rstrip("_-")))
