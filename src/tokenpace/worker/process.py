"""The parent's handle on one worker process."""

import os
import signal
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import wait
from multiprocessing.reduction import send_handle
from threading import Thread
from typing import IO, Any, TypeVar

from tokenpace import environment, pauses
from tokenpace.engines.ranks import Place
from tokenpace.errors import KILLED, ChildDied, tells_of_no_memory
from tokenpace.worker import boot
from tokenpace.worker.protocol import Call, Failed, Load, Paused, Reply, Result, Resume
from tokenpace.worker.spawning import Spawn, process_settings, spawn_anew

Log = Callable[[str], None]
T = TypeVar("T")

_LINES_KEPT = 40
_LINES_SHOWN = 5
_LONGEST_EXIT_SECONDS = 600  # Freeing a large model's memory can take a while.


def with_replies(handles: Iterable[T], seconds: float | None = None) -> list[T]:
    """Wait until any of these handles has a reply, and return those that do. Each needs only a `fileno` method.

    A pause by Ctrl-Z does not count towards `seconds`.
    """
    awaited: list[Any] = list(handles)
    began = pauses.monotonic()
    while True:
        count, waited = pauses.count(), pauses.monotonic() - began
        ready: list[Any] = wait(awaited, seconds and max(0, seconds - waited))
        if ready or count == pauses.count():
            return ready


class Process:
    """A worker on this machine. It leads a process group, which holds whatever it starts."""

    def __init__(self, spawn: Spawn, log: Log, who: str = "the worker") -> None:
        self._who = who
        self._oom_kills = environment.oom_kills()
        self._last_output: deque[str] = deque(maxlen=_LINES_KEPT)
        self._channel, channel = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)
        read_end, output = os.pipe()
        self._reader = Thread(target=self._drain, args=(os.fdopen(read_end, "rb"), log), daemon=True)
        self._reader.start()
        with channel, lifeline, os.fdopen(output, "wb"):
            self._child = spawn(channel.fileno(), lifeline.fileno(), output)
        self.pid = self._child.pid
        pauses.include(self.pid)

    @classmethod
    def loading(cls, load: Load, log: Log, place: Place | None = None, spawn: Spawn | None = None) -> "Process":
        """Start a worker, by default anew, and ask it to load an engine."""
        spawn = spawn or partial(spawn_anew, load.settings, ranks=place.local_size if place else 1)
        process = cls(spawn, log, f"rank {place.rank}" if place else "the worker")
        own = {key: value for key, value in load.settings.items() if key not in process_settings(load.settings)}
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
        with suppress(OSError):  # Waiting for the answer will tell why it is gone.
            self._channel.send(call)
        if isinstance(call, Resume):
            self._signal(signal.SIGCONT)

    def receive(self) -> Reply:
        """Wait for the next reply. A worker that has died replies `Failed`."""
        try:
            reply: Reply = self._channel.recv()
        except (EOFError, OSError):
            reply = replace(Failed.of(ChildDied(self._who, self._child.wait(boot.GRACE_SECONDS) or 0)), is_lost=True)
        if isinstance(reply, Paused):
            self._signal(signal.SIGSTOP)  # Its idle threads would otherwise spin through the next time slice.
        if isinstance(reply, Result):
            self._oom_kills = environment.oom_kills()  # It has outlived any so far.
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

    def send_descriptors(self, *descriptors: int) -> None:
        with suppress(OSError):  # Waiting for the answer will tell why it is gone.
            for descriptor in descriptors:
                send_handle(self._channel, descriptor, self.pid)

    def kill(self) -> None:
        """End the worker and all that it started, from any thread. Its next reply says that it died."""
        self._signal_group(signal.SIGKILL)

    def stop(self) -> None:
        """End the worker and all that it started, and wait until its memory is free."""
        if self._channel.closed:
            return
        self._channel.close()
        pauses.exclude(self.pid)
        self._signal_group(signal.SIGTERM)
        self._signal_group(signal.SIGCONT)  # It may be waiting for its slice.
        # Its output closes once every process of the group is gone, a launched server included.
        self._reader.join(boot.GRACE_SECONDS)
        self._signal_group(signal.SIGKILL)
        self._child.wait(_LONGEST_EXIT_SECONDS)
        self._reader.join(boot.GRACE_SECONDS)
        self._lifeline.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
