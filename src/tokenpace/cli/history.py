"""Shows a history, on stdout or in a file."""

import sys
from pathlib import Path

from tokenpace.cli.output import _drawn, _print
from tokenpace.errors import InputError
from tokenpace.history.schema import History
from tokenpace.report.document import printable
from tokenpace.report.history import formats, layout
from tokenpace.results.reading import is_results_file

_ASCII_SPARKLINE = str.maketrans(layout.BARS + layout.GAP, "12345678.")


def show_history(history: History, format: str, target: Path | None, details: bool) -> None:
    if target:
        _save(formats.render(history, format, details), target.expanduser())
    elif format == "html":
        _print(formats.render(history, format), "utf-8")
    else:
        text = (
            _drawn(layout.layout(history, details)) if format == "table" else formats.render(history, format, details)
        )
        has_bars = sys.stdout.encoding.lower().startswith("utf")
        _print(text if has_bars else text.translate(_ASCII_SPARKLINE), sys.stdout.encoding)
    if target or format in ("json", "html"):  # so that a log names them, though no one reads the report
        for one in history["left_out"]:
            print(printable(f"Left out: {one['message']}"), file=sys.stderr)


def _save(text: str, target: Path) -> None:
    try:
        if is_results_file(target):
            raise InputError(f"{target} is a results file, which a report must not replace")
        target.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    print(printable(f"Saved {target}"), file=sys.stderr)
