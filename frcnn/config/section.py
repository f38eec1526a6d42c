"""The base of all config sections, and conversions between sections and plain nested dicts."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from frcnn.errors import UserError

Tree = dict[str, Any]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
NonNegative = Annotated[float, Meta(ge=0, le=1e12)]
Count = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0)]
# The command line takes such a value exactly as typed, and never sweeps it.
PathText = Annotated[str, Meta(min_length=1, extra={"path": True})]


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A group of settings. `__post_init__` raises ValueError for values that clash."""


S = TypeVar("S", bound=Section)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """{"a": {"b": 1}} becomes {"a.b": 1}."""
    flat: Tree = {}
    for key, value in tree.items():
        is_branch = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if is_branch else {f"{prefix}{key}": value}
    return flat


def nest(flat: Mapping[str, Any]) -> Tree:
    """The inverse of `flatten`."""
    tree: Tree = {}
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return tree


def to_flat(section: Section) -> Tree:
    """Dotted keys and JSON values."""
    return flatten(msgspec.json.decode(msgspec.json.encode(section)))


def key_types(kind: type[Section], prefix: str = "") -> Tree:
    """The annotation of every dotted key of a section."""
    types: Tree = {}
    for field in msgspec.structs.fields(kind):
        if isinstance(field.type, type) and issubclass(field.type, Section):
            types |= key_types(field.type, f"{prefix}{field.name}.")
        else:
            types[prefix + field.name] = field.type
    return types


def parse(kind: type[S], flat: Mapping[str, Any], prefix: str = "") -> S:
    """Build a section from dotted keys. Messages show each key after `prefix`."""
    known = key_types(kind)
    for key, value in flat.items():
        if key not in known:
            raise UserError(f"Unknown key {prefix}{key}. {_suggestion(key, list(known), prefix)}")
        try:
            msgspec.convert(value, known[key])
        except msgspec.ValidationError as error:
            raise UserError(f"{prefix}{key}={value} is not valid: {error}.") from error
    try:
        return msgspec.convert(nest(flat), kind)
    except msgspec.ValidationError as error:
        raise UserError(str(error).replace("`$.", f"`{prefix}")) from error


def updated(section: S, changes: Mapping[str, Any], prefix: str = "") -> S:
    """A copy of `section` with some dotted keys changed."""
    return parse(type(section), to_flat(section) | dict(changes), prefix)


def _suggestion(key: str, known: list[str], prefix: str) -> str:
    leaves = {name.rpartition(".")[2] for name in known}
    near_leaf = difflib.get_close_matches(key.rpartition(".")[2], leaves, n=1, cutoff=0.75)
    same_leaf = [name for name in known if name.rpartition(".")[2] in near_leaf]
    nearest = difflib.get_close_matches(key, same_leaf or known, n=1, cutoff=0)
    return f"Did you mean {prefix}{nearest[0]}?"
