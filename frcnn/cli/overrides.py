"""From `key=value` words to the settings of one run, or of each run of a sweep."""

import difflib
import itertools
import math
from collections.abc import Collection, Sequence

from frcnn.cli.values import MAX_RUNS, read_values
from frcnn.config.section import Tree
from frcnn.errors import UserError

_USUAL_NAMES = {"hydra.run.dir": "output", "hydra.sweep.dir": "output"}


def read_overrides(words: Sequence[str], types: Tree, multirun: bool) -> list[Tree]:
    """Dotted keys and values for each run. The last key of a sweep varies fastest."""
    choices = {}
    for word in words:
        key, equals, text = word.partition("=")
        key = key.removeprefix("+").removeprefix("+")
        if not equals:
            raise UserError(
                f"Expected key=value, not {word}. Leave no space around =, "
                "and put a value that has spaces in quotes."
            )
        require_known("key", key, types)
        choices[key] = read_values(key, text, types[key])
        if len(choices[key]) > 1 and not multirun:
            raise UserError(
                f"{word} has several values. Add -m to run once with each. "
                f"A list is written [a,b], and text with a comma \"{key}='a,b'\"."
            )
    count = math.prod(map(len, choices.values()))
    if not 1 <= count <= MAX_RUNS:
        raise UserError(f"A sweep must have from 1 to {MAX_RUNS} runs.")
    return [dict(zip(choices, run, strict=True)) for run in itertools.product(*choices.values())]


def require_known(what: str, name: str, known: Collection[str]) -> None:
    """Refuse a name that is not known, suggesting the nearest that is."""
    if name in known:
        return
    leaf = name.rpartition(".")[2]
    leaves = {candidate: candidate.rpartition(".")[2] for candidate in known}
    near_leaf = difflib.get_close_matches(leaf, leaves.values(), n=1, cutoff=0.75)
    likely = [candidate for candidate in known if leaves[candidate] in near_leaf]
    nearest = difflib.get_close_matches(_USUAL_NAMES.get(name, name), likely or known, 1, 0)
    raise UserError(f"Unknown {what} {name}." + "".join(f" Did you mean {n}?" for n in nearest))
