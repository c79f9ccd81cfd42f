"""The parent's handle on one worker process."""

import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from threading import Thread
from typing import IO, Any

from tokenpace.engines.ranks import Place
from tokenpace.errors import ChildDied, InputError, MeasureError, tells_of_no_memory
from tokenpace.records import Settings
from tokenpace.worker import boot

Log = Callable[[str], None]

_LINES_KEPT = 40
_LINES_SHOWN = 5
_PARENT_KEYS = ("python", "env.")


class Process:
    """It leads a process group of its own."""

    def __init__(self, settings: Settings, log: Log, who: str = "the worker") -> None:
        self._who = who
        self._last_output: deque[str] = deque(maxlen=_LINES_KEPT)
        self._channel, theirs = Pipe()
        python = settings.get("python", sys.executable)
        variables = {key[4:]: value for key, value in settings.items() if key.startswith("env.")}
        # As if its environment were activated: libraries build extensions with the ninja in there.
        path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(python).absolute().parent)])
        try:
            self._process = subprocess.Popen(
                [python, "-u", boot.__file__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PATH": path} | variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        except OSError as error:
            self._channel.close()
            raise InputError(f"cannot run python={Path(python)}: {error.strerror}") from None
        finally:
            theirs.close()
        self._reader = Thread(target=self._drain, args=(self._process.stdout, log), daemon=True)
        self._reader.start()

    @classmethod
    def loading(cls, module: str, settings: Settings, log: Log, place: Place | None = None) -> "Process":
        """One that has been asked to load an engine."""
        process = cls(settings, log, f"rank {place.rank}" if place else "the worker")
        own = {key: value for key, value in settings.items() if not key.startswith(_PARENT_KEYS)}
        process.ask("load", module, own | {"place": place} if place else own)
        return process

    def _drain(self, output: IO[bytes], log: Log) -> None:
        with output:
            for line in output:
                if text := line.decode(errors="replace").rstrip():
                    self._last_output.append(text.rpartition("\r")[2].strip()[-200:])
                    log(text)

    def fileno(self) -> int:
        return self._channel.fileno()

    def ask(self, method: str, *arguments: Any) -> None:
        with suppress(OSError):  # waiting for the answer will tell why it is gone
            self._channel.send((method, arguments))

    def receive(self) -> tuple[str, Any]:
        """The next message's kind and value. An error is raised."""
        try:
            kind, value = self._channel.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(boot.GRACE_SECONDS)
            raise self._with_last_output(ChildDied(self._who, self._process.returncode or 0)) from None
        if kind == "error":
            raise self._with_last_output(value) if isinstance(value, ChildDied) else value
        return kind, value

    def _with_last_output(self, death: ChildDied) -> MeasureError:
        self.stop()
        lines = list(self._last_output)
        if telling := list(filter(tells_of_no_memory, lines)):
            death.status, death.message = "out_of_memory", f"{death}: {telling[0]}"
        elif death.status == "error" and lines:
            death.message += f". Its last output: {' | '.join(lines[-_LINES_SHOWN:])}"
        return death

    def stop(self) -> None:
        """Ends the worker and all that it started, and waits until its memory is free."""
        if self._channel.closed:
            return
        self._channel.close()
        self._signal(signal.SIGTERM)
        # Its output closes once every process of the group is gone, a launched server included.
        self._reader.join(boot.GRACE_SECONDS)
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._reader.join(boot.GRACE_SECONDS)
        assert self._process.stdin
        self._process.stdin.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
