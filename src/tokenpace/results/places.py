"""Where a run's results go: in the file that `-o` names, beside the report that it names, or in the default folder."""

import glob
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from time import strftime

DEFAULT_FOLDER = Path("tokenpace-results")
REPORT_SUFFIXES = {".md": "markdown", ".csv": "csv", ".json": "json", ".html": "html", ".htm": "html"}


def new_names(report: Path | None, command: str) -> Iterator[Path]:
    """Yield names for a new results file, best first: x.jsonl, x-2.jsonl and so on for the report x.html."""
    folder = report.parent if report else DEFAULT_FOLDER
    stem = report.stem if report else f"{strftime('%Y%m%d-%H%M%S')}-{command}"
    for number in count(1):
        yield folder / (f"{stem}-{number}.jsonl" if number > 1 else f"{stem}.jsonl")


def beside(report: Path) -> list[Path]:
    """Return the files that have a name that `new_names` gives for this report."""
    found = filter(Path.is_file, report.parent.glob(f"{glob.escape(report.stem)}*.jsonl"))
    return [path for path in found if re.fullmatch(r"(-\d+)?", path.stem.removeprefix(report.stem))]
