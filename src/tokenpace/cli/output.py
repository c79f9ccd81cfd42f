"""Writes results to stdout or a file, and errors to stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import get_terminal_size
from typing import TYPE_CHECKING, Any

import typer

from tokenpace.cli.streams import discard, say
from tokenpace.errors import InputError
from tokenpace.report.document import Paragraph, Section

if TYPE_CHECKING:
    from tokenpace.api import Summary


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn an `InputError` into one line on stderr and exit code 2."""
    try:
        yield
    except InputError as error:
        say(f"error: {error}")
        raise typer.Exit(2) from None


def drawn(sections: list[Section]) -> str:
    """Lay a report out for the terminal's width."""
    from tokenpace.report import terminal

    width = get_terminal_size((terminal.WIDTH, 25)).columns
    return terminal.render(sections, colour=sys.stdout.isatty(), width=width)


def print_encoded(text: str, encoding: str) -> None:
    """Print text, with a question mark for any character that the encoding lacks."""
    try:
        sys.stdout.buffer.write(text.encode(encoding, "replace"))
        sys.stdout.flush()
    except OSError as error:
        discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` has had all that it wants.
            raise InputError(f"cannot write to standard output: {error.strerror}") from None


def show_answer(answer: dict[str, Any], layout: Callable[[dict[str, Any]], list[Section]], as_json: bool) -> None:
    print_encoded(json.dumps(answer, indent=2) + "\n" if as_json else drawn(layout(answer)), sys.stdout.encoding)


def save_report(text: str, target: Path, sources: Iterable[Path]) -> None:
    """Write a report of the results files `sources`, and say so."""
    from tokenpace.report import saving

    saving.write(text, target, sources)
    say(f"Saved {target}")


def show(
    summary: "Summary", format: str, target: Path | None = None, details: bool = False, sources: Iterable[Path] = ()
) -> None:
    """Print a summary, or save it. `sources` are the results files that it is of."""
    from tokenpace.report.layout import gate, layout

    if target:
        save_report(summary.render(format, details=details), target, sources)
        for block in gate(summary._figures):
            if isinstance(block, Paragraph):
                say(block.text)  # so that a log says why the job failed
    elif format == "table":
        print_encoded(drawn(layout(summary._figures, details)), sys.stdout.encoding)
    else:
        print_encoded(summary.render(format, details=details), "utf-8" if format == "html" else sys.stdout.encoding)
