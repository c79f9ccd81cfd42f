"""Results to stdout or a file, errors to stderr, and the exit code."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import get_terminal_size
from typing import TYPE_CHECKING, Any

import typer

from tokenpace.errors import InputError
from tokenpace.report.document import Paragraph, Section, printable

if TYPE_CHECKING:
    from tokenpace.api import Summary


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2) from None


def _drawn(sections: list[Section]) -> str:
    from tokenpace.report import terminal

    width = get_terminal_size((terminal.WIDTH, 25)).columns
    return terminal.render(sections, colour=sys.stdout.isatty(), width=width)


def _print(text: str, encoding: str) -> None:
    sys.stdout.buffer.write(text.encode(encoding, "replace"))
    sys.stdout.flush()


def show_answer(answer: dict[str, Any], layout: Callable[[dict[str, Any]], list[Section]], as_json: bool) -> None:
    _print(json.dumps(answer, indent=2) + "\n" if as_json else _drawn(layout(answer)), sys.stdout.encoding)


def show(summary: "Summary", format: str, target: Path | None = None, details: bool = False) -> None:
    from tokenpace.report.layout import gate, layout
    from tokenpace.results.reading import is_results_file

    if target is None:
        text = (
            _drawn(layout(summary._figures, details)) if format == "table" else summary.render(format, details=details)
        )
        _print(text, "utf-8" if format == "html" else sys.stdout.encoding)
        return
    text, target = summary.render(format, details=details), target.expanduser()
    try:
        if is_results_file(target):
            raise InputError(f"{target} is a results file, which a report must not replace")
        target.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    for line in (*(block.text for block in gate(summary._figures) if isinstance(block, Paragraph)), f"Saved {target}"):
        print(printable(line), file=sys.stderr)  # so that a log says why the job failed
