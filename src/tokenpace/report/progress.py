"""Progress on stderr: one line redrawn in a terminal, or a line a stage in a log or a notebook."""

import sys
from shutil import get_terminal_size

from tokenpace.pauses import monotonic
from tokenpace.records import Notice
from tokenpace.report.document import printable
from tokenpace.report.streams import say, write_stderr
from tokenpace.runner.display import Display

_CLEAR = "\r\x1b[K"
_REDRAW_SECONDS = 0.9  # drawing takes a core from the trial
_LOG_SECONDS = 30
_LEAST_STAGE, _MARGIN = 12, 12  # characters


def is_interactive() -> bool:
    """Return whether a person is likely to watch stderr: it is a terminal, or this is a notebook's kernel."""
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


class StderrDisplay(Display):
    """Shows a run's progress and warnings, and with `verbose` what its libraries print."""

    def __init__(self, verbose: bool = False) -> None:
        self._verbose = verbose
        self._live = sys.stderr.isatty() and not verbose
        self._started = self._shown = monotonic()
        self._stage = ""

    def stage(self, text: str) -> None:
        if text != self._stage:
            self._stage = text
            self._show(text)

    def detail(self, text: str) -> None:
        if monotonic() - self._shown >= (_REDRAW_SECONDS if self._live else _LOG_SECONDS):
            # In a narrow terminal the stage gives way, as it has been shown and does not change.
            room = max(_LEAST_STAGE, get_terminal_size().columns - len(text) - _MARGIN) if self._live else None
            stage = self._stage if not room or len(self._stage) <= room else f"{self._stage[: room - 3]}..."
            self._show(f"{stage}; {text}")

    def warn(self, notice: Notice) -> None:
        from tokenpace.report.warnings import message  # It imports numpy and scipy, which --help must not wait for.

        write_stderr(f"{_CLEAR * self._live}[warning] {printable(message(notice))}\n")

    def log(self, text: str) -> None:
        if self._verbose:
            say(text.rpartition("\r")[2])

    def _show(self, text: str) -> None:
        self._shown = monotonic()
        minutes, seconds = divmod(int(self._shown - self._started), 60)
        line = f"[{minutes}:{seconds:02}] {printable(text)}"
        write_stderr(_CLEAR + line[: get_terminal_size().columns - 1] if self._live else line + "\n")

    def close(self) -> None:
        if self._live:
            write_stderr(_CLEAR)
