"""The formats that a history comes in."""

import json

from tokenpace.errors import InputError, suggestion
from tokenpace.history import page
from tokenpace.history.layout import layout
from tokenpace.history.schema import History
from tokenpace.report import markdown, terminal

FORMATS = ("table", "markdown", "json", "html")


def render(history: History, format: str, details: bool = False) -> str:
    if format not in FORMATS:
        raise InputError(f"a history has no format {format!r}. {suggestion(format, FORMATS)}")
    if format == "json":
        return json.dumps(history, indent=2) + "\n"
    if format == "html":
        return page.render(history)
    sections = layout(history, details)
    return markdown.render(sections) if format == "markdown" else terminal.render(sections)
