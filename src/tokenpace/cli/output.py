"""Results to stdout or a file, errors to stderr, and the exit code."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import get_terminal_size
from typing import TYPE_CHECKING

import typer

from tokenpace.errors import InputError
from tokenpace.report.document import printable

if TYPE_CHECKING:
    from tokenpace.api import Summary


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2) from None


def show(summary: "Summary", format: str, target: Path | None = None) -> None:
    from tokenpace.report import layout, terminal
    from tokenpace.results import is_results_file

    if target is None and format == "table" and sys.stdout.isatty():
        text = terminal.render(layout.layout(summary._figures), colour=True, width=get_terminal_size().columns)
    else:
        text = summary.render(format)
    if target is None:
        sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
        sys.stdout.flush()
        return
    target = target.expanduser()
    try:
        if is_results_file(target):
            raise InputError(f"{target} is a results file, which a report must not replace")
        target.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
