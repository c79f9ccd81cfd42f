"""Shows a history, on stdout or in a file."""

import sys
from pathlib import Path

from tokenpace.cli.output import drawn, print_encoded, save_report
from tokenpace.report.streams import say
from tokenpace.trends import formats, layout
from tokenpace.trends.schema import History


def show_history(history: History, format: str, target: Path | None, details: bool) -> None:
    """Print a history in a format, or save it to `target`."""
    if target:
        sources = [one["file"] for one in history["runs"]] + [one["file"] for one in history["left_out"]]
        save_report(formats.render(history, format, details), target, map(Path, sources))
    elif format == "html":
        print_encoded(formats.render(history, format), "utf-8")
    else:
        text = drawn(layout.layout(history, details)) if format == "table" else formats.render(history, format, details)
        has_bars = sys.stdout.encoding.lower().startswith("utf")
        print_encoded(text if has_bars else text.translate(layout.ASCII_SPARKLINES), sys.stdout.encoding)
    if target or format in ("json", "html"):  # so that a log names them, though no one reads the report
        for one in history["left_out"]:
            say(f"Left out: {one['message']}")
