"""Saving a report as a file."""

from os import PathLike
from pathlib import Path
from typing import Any

from tokenpace.errors import InputError

SUFFIXES = {".md": "markdown", ".csv": "csv", ".json": "json", ".html": "html", ".htm": "html"}


def take_report_file(options: dict[str, Any]) -> Path | None:
    """If the option `output` names a report, remove it from the options and return it.

    It is checked now, so that a mistake does not come to light only after the measuring.
    """
    given = options.get("output")
    if not isinstance(given, str | PathLike) or Path(given).suffix.lower() not in SUFFIXES:
        return None
    target = Path(options.pop("output")).expanduser()
    if not target.parent.is_dir():
        raise InputError(f"cannot write {target}: there is no folder {target.parent}")
    if (trace := options.get("perfetto")) and Path(trace).expanduser().resolve() == target.resolve():
        raise InputError(f"{target} cannot be both the report and the trace")
    _check(target)
    return target


def write(text: str, target: Path) -> None:
    """Write a report to a file, unless that is a results file."""
    target = target.expanduser()
    _check(target)
    try:
        target.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None


def _check(target: Path) -> None:
    from tokenpace.results.reading import is_results_file  # It is slow to import, and --help imports this module.

    try:
        if is_results_file(target):
            raise InputError(f"{target} is a results file, which a report must not replace")
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
