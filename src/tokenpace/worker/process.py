"""The parent's handle on one worker process."""

import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from threading import Thread
from typing import IO

from tokenpace import environment
from tokenpace.engines.ranks import Place
from tokenpace.errors import KILLED, ChildDied, InputError, tells_of_no_memory
from tokenpace.records import Settings
from tokenpace.worker import boot
from tokenpace.worker.protocol import Call, Failed, Load, Reply, Result

Log = Callable[[str], None]

_LINES_KEPT = 40
_LINES_SHOWN = 5
_PARENT_KEYS = ("python", "env.")


class Process:
    """A worker on this machine. It leads a process group, which holds whatever it starts."""

    def __init__(self, settings: Settings, log: Log, who: str = "the worker") -> None:
        self._who = who
        self._oom_kills = environment.oom_kills()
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
    def loading(cls, load: Load, log: Log, place: Place | None = None) -> "Process":
        """Start a worker and ask it to load an engine."""
        process = cls(load.settings, log, f"rank {place.rank}" if place else "the worker")
        own = {key: value for key, value in load.settings.items() if not key.startswith(_PARENT_KEYS)}
        process.ask(replace(load, settings=own | {"place": place} if place else own))
        return process

    def _drain(self, output: IO[bytes], log: Log) -> None:
        with output:
            for line in output:
                if text := line.decode(errors="replace").rstrip():
                    self._last_output.append(text.rpartition("\r")[2].strip()[-200:])
                    log(text)

    def fileno(self) -> int:
        return self._channel.fileno()

    def ask(self, call: Call) -> None:
        with suppress(OSError):  # waiting for the answer will tell why it is gone
            self._channel.send(call)

    def receive(self) -> Reply:
        """Wait for the next reply. A worker that has died replies `Failed`."""
        try:
            reply: Reply = self._channel.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(boot.GRACE_SECONDS)
            reply = Failed.of(ChildDied(self._who, self._process.returncode or 0))
        if isinstance(reply, Result):
            self._oom_kills = environment.oom_kills()  # it has outlived any so far
        return self._explained(reply) if isinstance(reply, Failed) and reply.is_death else reply

    def _explained(self, death: Failed) -> Failed:
        """Add what the last output, or the system, says about why a process died."""
        self.stop()
        lines = list(self._last_output)
        if telling := list(filter(tells_of_no_memory, lines)):
            return replace(death, status="out_of_memory", message=f"{death.message}: {telling[0]}")
        if not death.message.endswith(KILLED):
            last_words = f". Its last output: {' | '.join(lines[-_LINES_SHOWN:])}" if lines else ""
            return replace(death, message=death.message + last_words)
        if self._oom_kills is None:
            return replace(death, message=f"{death.message}, by another program or for lack of memory")
        if environment.oom_kills() == self._oom_kills:
            return replace(death, message=f"{death.message} by a person or another program, not by the kernel")
        return replace(death, status="out_of_memory", message=f"{death.message} by the kernel, for lack of memory")

    def stop(self) -> None:
        """End the worker and all that it started, and wait until its memory is free."""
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
