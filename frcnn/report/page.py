"""Pages that are one offline file: no scripts, with their style, charts and pictures inside."""

import base64
import io
import shlex
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from frcnn.files import write_atomically
from frcnn.report import charts


def write_page(path: Path, template: str, **context: Any) -> None:
    """Render a file of `templates/`. Every value is escaped."""
    page = _environment().get_template(template).render(context)
    # A file name that is not valid Unicode must not cost the whole report.
    write_atomically(path, page.encode(errors="replace"))


def embed_picture(picture: Image.Image) -> str:
    """An RGB picture as the `src` of an image element."""
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=82, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def _figure(value: float | None, form: str = ".3f") -> str:
    return "\N{EN DASH}" if value is None or value != value else format(value, form)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": _figure,
        "thousands": "{:,}".format,
        "shell_word": shlex.quote,
    }
    for chart in (charts.line_chart, charts.histogram, charts.sparkline):
        environment.globals[chart.__name__] = chart
    return environment
