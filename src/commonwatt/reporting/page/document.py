"""Rendering of sections to one HTML document that embeds its styles, its data and plotly.js."""

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

import jinja2

from commonwatt.core.storage import write_file
from commonwatt.core.text import escape_control_characters
from commonwatt.reporting.page.blocks import Cell, Section

_SCRIPT_NAMES = ("plots.js", "live.js", "page.js")
_NUMERIC_CELL_PATTERN = re.compile(r"(?!\d{4}-)[-+<>]?[\d,.]+(\D|$)|\N{EN DASH}$|$")


def render_page(
    title: str, subtitle: str, sections: Sequence[Section], *, refresh_s: int | None = None, has_scripts: bool = True
) -> str:
    """Return the page's HTML.

    With `refresh_s` the page is live: at that interval it requests its own path with the query parameters `site`,
    `find` and `content_only`, and takes its content from the response, which needs no scripts.
    """
    sections = [section for section in sections if section.blocks]
    return _load_template().render(
        title=title, subtitle=subtitle, sections=sections, refresh_s=refresh_s, has_scripts=has_scripts
    )


def write_page(path: Path, title: str, subtitle: str, sections: Sequence[Section]) -> None:
    write_file(path, render_page(title, subtitle, sections).encode())


@cache
def _load_template() -> jinja2.Template:
    resources = files(__package__)
    script_paths = [files("plotly") / "package_data/plotly.min.js", *(resources / name for name in _SCRIPT_NAMES)]
    scripts = [path.read_text("utf-8") for path in script_paths]
    # The Content-Security-Policy allows only the scripts with these hashes.
    script_hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    environment = jinja2.Environment(
        autoescape=True, finalize=_escape_text, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "type_name": lambda block: type(block).__name__,
        "numeric_columns": _detect_numeric_columns,
        "escape_text": _escape_text,
    }
    template_globals = {
        "scripts": scripts,
        "script_hashes": script_hashes,
        "styles": (resources / "page.css").read_text("utf-8"),
    }
    return environment.from_string((resources / "page.html").read_text("utf-8"), template_globals)


def _escape_text(value: object) -> object:
    """Escape control characters, except in the page's own markup, which is a subclass of `str`."""
    return escape_control_characters(value) if type(value) is str else value


def _detect_numeric_columns(rows: list[list[Cell]]) -> list[bool]:
    return [
        all(_NUMERIC_CELL_PATTERN.match(cell.text) and not cell.is_picker_link for cell in column)
        for column in zip(*rows, strict=True)
    ]
