"""What every page shares: its templates, style sheet and scripts, and the way that it holds charts."""

import re
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files
from textwrap import wrap
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from tokenpace.report.document import Section, Table, printable
from tokenpace.report.html.columns import breakable, styled_columns
from tokenpace.report.html.shapes import Bars, Chart

_SCRIPTS = ("page.js", "tips.js", "save.js")
_NOTE_WIDTH = 76  # characters of the small print under a saved chart
_LONGEST_SLUG = 80

templates = Environment(
    loader=PackageLoader(__package__ or "", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters |= {"printable": printable, "breakable": breakable, "styled_columns": styled_columns}
templates.tests["table"] = lambda block: isinstance(block, Table)


@dataclass(frozen=True)
class DrawnChart:
    title: str
    caption: str
    svg: str
    notes: list[str]  # the lines that are added under it when it is saved
    file_name: str  # without a suffix


def render_page(template: str | Template, title: str, **context: Any) -> str:
    """Fill a template that extends `frame.html`. The page may run its own script and load nothing."""
    script = "".join(files(__package__).joinpath(name).read_text(encoding="utf-8") for name in _SCRIPTS)
    script_hash = b64encode(sha256(script.encode()).digest()).decode()
    return templates.get_template(template).render(title=title, script=script, script_hash=script_hash, **context)


def render_fragment(opening: list[Section], details: list[Section]) -> str:
    """Return HTML without charts or scripts for a notebook's cell, with `details` folded."""
    return templates.get_template("notebook.html").render(opening=opening, details=details)


def drawn(charts: Sequence[Chart | Bars], notes: Sequence[str], file_stem: str) -> list[DrawnChart]:
    """Draw a page's charts. A saved one carries its caption and `notes`, and its name starts with `file_stem`."""
    from tokenpace.report.html import plots  # Importing matplotlib takes half a second.

    found, names = [], Counter[str]()
    for chart in charts:
        left_out = plots.left_out(chart)
        caption = f"{chart.caption} {left_out:,} more are only in the tables." if left_out else chart.caption
        lines = [line for note in (caption, *notes) for line in wrap(printable(note), _NOTE_WIDTH, max_lines=4)]
        name = f"{_slug(file_stem)}-{_slug(chart.title)}"
        names[name] += 1
        file_name = name if names[name] == 1 else f"{name}-{names[name]}"
        found.append(DrawnChart(chart.title, caption, plots.svg(chart), lines, file_name))
    return found


def _slug(text: str) -> str:
    """Keep what is safe in a file's name. A long text keeps its end, where the date is."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[-_LONGEST_SLUG:].strip("-")
