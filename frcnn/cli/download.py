"""Fetch a public data set: voc07, voc12, coco2017 or bccd.

  frcnn download voc07 output=DIR

The default output is data/voc, data/coco or data/bccd. The same command continues a download that
was cut off. An archive that you put in the output folder is checked and used in its place.
"""

import logging
import shlex
from pathlib import Path
from typing import Literal

from msgspec import UNSET, UnsetType

from frcnn.config.section import PathText, Section

log = logging.getLogger(__name__)
POSITIONAL = "name"


class Options(Section, frozen=True):
    name: Literal["voc07", "voc12", "coco2017", "bccd"]
    output: PathText | UnsetType = UNSET


def run(options: Options) -> None:
    from frcnn.data.download import download
    from frcnn.data.public_sets import PUBLIC_SETS
    from frcnn.report.terminal import progress

    # Without the year, so that both years of VOC land in one VOCdevkit.
    usual = Path("data", options.name.rstrip("0123456789"))
    output = usual if options.output is UNSET else Path(options.output)
    with progress(options.name, None, unit="MB") as bar:
        download(
            PUBLIC_SETS[options.name],
            output,
            lambda stage, done, total: bar.update(done / 1e6, total / 1e6 or None, stage),
        )
    log.info("Ready: %s", shlex.quote(f"data.root={output}"))
