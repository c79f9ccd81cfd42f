"""Shows a history, on stdout or in a file."""

import sys
from pathlib import Path

from tokenpace.cli.output import drawn, print_encoded, save_report
from tokenpace.history.schema import History
from tokenpace.report.document import printable
from tokenpace.report.history import formats, layout

_ASCII_SPARKLINE = str.maketrans(layout.BARS + layout.GAP, "12345678.")


def show_history(history: History, format: str, target: Path | None, details: bool) -> None:
    if target:
        save_report(formats.render(history, format, details), target)
    elif format == "html":
        print_encoded(formats.render(history, format), "utf-8")
    else:
        text = drawn(layout.layout(history, details)) if format == "table" else formats.render(history, format, details)
        has_bars = sys.stdout.encoding.lower().startswith("utf")
        print_encoded(text if has_bars else text.translate(_ASCII_SPARKLINE), sys.stdout.encoding)
    if target or format in ("json", "html"):  # so that a log names them, though no one reads the report
        for one in history["left_out"]:
            print(printable(f"Left out: {one['message']}"), file=sys.stderr)
