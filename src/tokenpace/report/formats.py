"""The formats that a report comes in."""

import json
from collections.abc import Callable

from tokenpace.errors import InputError, suggestion
from tokenpace.report import flat, markdown, terminal
from tokenpace.report.layout import layout
from tokenpace.summary.schema import Figures

FORMATS: dict[str, Callable[[Figures], str]] = {
    "table": lambda figures: terminal.render(layout(figures)),
    "markdown": lambda figures: markdown.render(layout(figures, gate_first=True)),
    "csv": flat.to_csv,
    "json": lambda figures: json.dumps(figures, indent=2, allow_nan=False) + "\n",
}


def render(figures: Figures, format: str) -> str:
    """HTML is not among these, as its charts need the trials too."""
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}. {suggestion(format, [*FORMATS, 'html'])}")
    return FORMATS[format](figures)
