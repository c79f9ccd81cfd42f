"""The parent's handle on a worker."""

import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from threading import Thread
from typing import IO, Any

from tokenpace.engines import Progress
from tokenpace.errors import InputError, MeasureError
from tokenpace.records import Conversation, Job, Prompt, Settings
from tokenpace.worker import boot
from tokenpace.worker.host import Measured, Ready

# Loading is silent for long stretches, so a short --timeout meant for trials must not cut it off.
_LEAST_LOAD_TIMEOUT = 900.0
_PARENT_KEYS = ("name", "python", "env.")


class Worker:
    """One engine in its own process group. Calls block, and raise `MeasureError` or `InputError`."""

    ready: Ready

    def __init__(self, settings: Settings, timeout: float, progress: Progress, log: Callable[[str], None]) -> None:
        self._settings = settings
        self._timeout = timeout
        self._progress = progress
        self._last_output: deque[str] = deque(maxlen=3)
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

    def _drain(self, output: IO[bytes], log: Callable[[str], None]) -> None:
        with output:
            for line in output:
                if text := line.decode(errors="replace").rstrip():
                    self._last_output.append(text.rpartition("\r")[2].strip()[-200:])
                    log(text)

    def load(self, module: str) -> None:
        settings = {k: v for k, v in self._settings.items() if not k.startswith(_PARENT_KEYS)}
        self.ready = self._call(max(self._timeout, _LEAST_LOAD_TIMEOUT), "load", module, settings)

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        encoded: list[Prompt] = self._call(_LEAST_LOAD_TIMEOUT, "encode", prompts, template_args)
        return encoded

    def run(self, job: Job) -> Measured:
        measured: Measured = self._call(self._timeout, "run", job)
        return measured

    def _call(self, timeout: float, method: str, *arguments: Any) -> Any:
        try:
            self._channel.send((method, arguments))
            while self._channel.poll(timeout):
                kind, value = self._channel.recv()
                if kind == "result":
                    return value
                if kind == "error":
                    raise value
                self._progress(value)
        except (EOFError, OSError):
            raise self._cause_of_death() from None
        raise MeasureError("timeout", f"no answer within {timeout:g} s. If it is just slow, raise --timeout.")

    def _cause_of_death(self) -> MeasureError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(boot.GRACE_SECONDS)
        code = self._process.returncode or 0
        self.stop()
        if code == -signal.SIGKILL:
            return MeasureError("out_of_memory", "the worker was killed, most likely for lack of memory")
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        output = " | ".join(self._last_output)
        return MeasureError("error", f"the worker {how}" + (f". Its last output: {output}" if output else ""))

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
        assert self._process.stdin
        self._process.stdin.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
