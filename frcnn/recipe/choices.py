"""Settings in layers: what was given always wins over what a rule offers."""

import logging

import msgspec

from frcnn.config.run import RunConfig
from frcnn.config.section import Tree, parse

log = logging.getLogger(__name__)


class Choices:
    def __init__(self, given: Tree, quiet: bool = False) -> None:
        self.given = given
        self.chosen: Tree = {}
        self.quiet = quiet

    @property
    def config(self) -> RunConfig:
        return parse(RunConfig, self.chosen | self.given)

    def offer(self, values: Tree, reason: str) -> None:
        """Take those of `values` that were not given, and say why."""
        taken = {key: value for key, value in values.items() if key not in self.given}
        self.chosen |= taken
        if taken and not self.quiet:
            log.info("%s:\n    %s", reason, as_overrides(taken))


def as_overrides(values: Tree) -> str:
    """As they would be typed on the command line."""
    texts = (v if isinstance(v, str) else msgspec.json.encode(v).decode() for v in values.values())
    return " ".join(f"{key}={text}" for key, text in zip(values, texts, strict=True))
