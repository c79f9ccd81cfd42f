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
from tokenpace.errors import ChildDied, InputError, MeasureError
from tokenpace.records import Conversation, Job, Prompt, Settings, Trace
from tokenpace.worker import boot
from tokenpace.worker.host import Measured, Ready

# Loading is silent for long stretches, so a short --timeout meant for trials must not cut it off.
_LEAST_LOAD_TIMEOUT = 900.0
_PARENT_KEYS = ("python", "env.")


class Worker:
    """One engine in its own process group. Calls block, and raise `MeasureError` or `InputError`."""

    ready: Ready

    def __init__(
        self, module: str, settings: Settings, timeout: float, progress: Progress, log: Callable[[str], None]
    ) -> None:
        self.is_loading = True
        self._timeout = timeout
        self._progress = progress
        self._last_output: deque[str] = deque(maxlen=5)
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
        self._send("load", module, {key: value for key, value in settings.items() if not key.startswith(_PARENT_KEYS)})

    def _drain(self, output: IO[bytes], log: Callable[[str], None]) -> None:
        with output:
            for line in output:
                if text := line.decode(errors="replace").rstrip():
                    self._last_output.append(text.rpartition("\r")[2].strip()[-200:])
                    log(text)

    def finish_loading(self) -> Ready:
        ready: Ready = self._answer(max(self._timeout, _LEAST_LOAD_TIMEOUT))
        self.ready, self.is_loading = ready, False
        return ready

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        self._send("encode", prompts, template_args)
        encoded: list[Prompt] = self._answer(_LEAST_LOAD_TIMEOUT)
        return encoded

    def run(self, job: Job) -> Measured:
        self._send("run", job)
        self._traces: list[Trace] = []
        measured: Measured = self._answer(self._timeout)
        measured.outcome.traces = self._traces
        return measured

    def _send(self, method: str, *arguments: Any) -> None:
        with suppress(OSError):  # waiting for the answer will tell why it is gone
            self._channel.send((method, arguments))

    def _answer(self, timeout: float) -> Any:
        try:
            while self._channel.poll(timeout):
                kind, value = self._channel.recv()
                if kind == "result":
                    return value
                if kind == "error":
                    raise self._with_last_output(value) if isinstance(value, ChildDied) else value
                if kind == "traces":
                    self._traces += value
                else:
                    self._progress(value)
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(boot.GRACE_SECONDS)
            raise self._with_last_output(ChildDied("the worker", self._process.returncode or 0)) from None
        raise MeasureError("timeout", f"no answer within {timeout:g} s. If it is just slow, raise --timeout.")

    def _with_last_output(self, death: ChildDied) -> MeasureError:
        self.stop()
        if death.status != "error" or not self._last_output:
            return MeasureError(death.status, death.message)
        return MeasureError("error", f"{death}. Its last output: {' | '.join(self._last_output)}")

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
