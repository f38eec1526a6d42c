"""Reading the value in `key=value` according to the key's type.

Numbers, flags and their lists follow Hydra's grammar. Text does not: that grammar refuses many
ordinary paths, and turns names such as 2024_01 into numbers.
"""

import itertools
import os
import re
from dataclasses import dataclass
from typing import Any

from msgspec import inspect

from frcnn.errors import UserError

MAX_RUNS = 1000
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_ITEM = re.compile(rf"\s*(?:{_QUOTED.pattern}|([^,]*?))\s*,")
_ENTRY = re.compile(rf"\s*(?:{_QUOTED.pattern}|([^,]*?))\s*:\s*([^,:]+?)\s*,")


@dataclass
class Shape:
    """What an annotation admits."""

    text: bool = False
    path: bool = False
    many: bool = False
    named: bool = False  # a mapping from names, such as those of classes
    null: bool = False
    words: tuple[str, ...] = ()  # the only texts allowed, if there is such a list

    @classmethod
    def of(cls, annotation: Any) -> "Shape":
        shape, pending = cls(), [inspect.type_info(annotation)]
        while pending:
            match pending.pop():
                case inspect.Metadata(type=inner, extra=extra):
                    shape.path |= "path" in (extra or {})
                    pending.append(inner)
                case inspect.UnionType(types=members):
                    pending.extend(members)
                case inspect.CollectionType(item_type=item):
                    shape.many = True
                    pending.append(item)
                case inspect.LiteralType(values=values):
                    shape.words = tuple(word for word in values if isinstance(word, str))
                    shape.text = bool(shape.words)
                case inspect.DictType():
                    shape.named = True
                case inspect.StrType():
                    shape.text = True
                case inspect.NoneType():
                    shape.null = True
        return shape


def read_values(key: str, text: str, annotation: Any) -> list[Any]:
    """The value that `text` stands for, or several where it is a sweep."""
    shape = Shape.of(annotation)
    if shape.null and text == "null":
        return [None]
    if shape.named and text.startswith("{"):
        return [_mapping(key, each) for each in re.split(r"(?<=\}),(?=\{)", text)]
    if not shape.text:
        return _by_grammar(key, text)
    if shape.many:
        items = _split(_inside(text, "[", "]"))
        return [_existing_paths(items) if shape.path else items]
    if shape.path:
        # Hydra's users have learnt to put a second pair of quotes around a path.
        is_quoted = _QUOTED.fullmatch(text) and not os.path.lexists(text)
        return [os.path.expanduser(text[1:-1] if is_quoted else text)]
    choices = _split(_inside(text, "choice(", ")")) or [""]
    values = [None if shape.null and choice == "null" else choice for choice in choices]
    if shape.words and not {*values} <= {*shape.words, None}:
        raise UserError(f"{key}={text} is not valid. Choose from {', '.join(shape.words)}.")
    return values


def read_stored(key: str, value: Any, annotation: Any) -> Any:
    """A value from a YAML file, where 1e-4 comes as text and ~ is not expanded."""
    if isinstance(value, list):
        return [read_stored(key, v, annotation) if isinstance(v, str) else v for v in value]
    if not isinstance(value, str):
        return value
    shape = Shape.of(annotation)
    if shape.text:
        return os.path.expanduser(value) if shape.path else value
    values = _by_grammar(key, value)
    return values[0] if len(values) == 1 else value


def _inside(text: str, opening: str, closing: str) -> str:
    is_wrapped = text.startswith(opening) and text.endswith(closing)
    return text[len(opening) : -len(closing)] if is_wrapped else text


def _split(text: str) -> list[str]:
    """Split at the commas that are not inside a quoted item."""
    return ["".join(groups) for groups in _ITEM.findall(text + ",")] if text.strip() else []


def _mapping(key: str, text: str) -> dict[str, Any]:
    """Read {name:1,other name:2}, keeping the names as typed."""
    entries = _inside(text, "{", "}") + ","
    if _ENTRY.sub("", entries) or not text.endswith("}"):
        raise UserError(f"Cannot read {key}={text}. Write it as {{name:0.3,other:0.5}}.")
    return {"".join(name): _by_grammar(key, value)[0] for *name, value in _ENTRY.findall(entries)}


def _existing_paths(pieces: list[str]) -> list[str]:
    """Expand ~, and put together again a path that was split at a comma of its own."""
    paths = []
    while pieces:
        readings = [os.path.expanduser(",".join(pieces[: n + 1])) for n in range(len(pieces))]
        last = next((n for n, path in enumerate(readings) if os.path.exists(path)), 0)
        paths.append(readings[last])
        pieces = pieces[last + 1 :]
    return paths


def _by_grammar(key: str, text: str) -> list[Any]:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    parser = OverridesParser.create()
    try:
        [override] = parser.parse_overrides([f"key={text}"])
        if not override.is_sweep_override():
            return [override.value()]
        choices = itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1)
        return [each.value() for each in parser.parse_overrides([f"key={c}" for c in choices])]
    except HydraException as error:
        raise UserError(
            f"Cannot read {key}={text}. Write a number, true, false, a list such as [1,2], "
            "or with -m a sweep such as 1,2 or range(1,4)."
        ) from error
