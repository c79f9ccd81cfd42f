"""The worker's side: holds one engine and answers the parent's calls."""

import gc
import platform
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tokenpace.engines import Engine, Outcome, Progress
from tokenpace.engines.memory import release_freed_memory
from tokenpace.engines.quiet import wait_until_quiet
from tokenpace.errors import ChildDied, InputError, MeasureError, one_line, tells_of_no_memory
from tokenpace.prompts.synthetic import Alphabet
from tokenpace.records import Case, Conversation, Job, Loaded, Notice, Prompt, Settings

_TRACES_A_MESSAGE = 256
_QUIET_SECONDS = 0.005


@dataclass(frozen=True)
class Ready:
    loaded: Loaded
    alphabet: Alphabet


@dataclass(frozen=True)
class Measured:
    outcome: Outcome
    peak_memory_bytes: int | None
    cpu_s: float
    notices: list[Notice]
    rank_peaks: list[int | None] | None = None


class Host:
    _engine: Engine

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._case: Case | None = None

    def load(self, module: str, settings: Settings) -> Ready:
        gc.disable()  # collections would take a good part of the libraries' import time
        try:
            self._engine = engine = import_module(module).load(settings, self._progress)
        except ImportError as error:
            raise InputError(f"a package is missing from this variant's Python: {one_line(error)}") from error
        finally:
            gc.enable()
        gc.collect()
        gc.freeze()  # so that no trial pays for a collection of the libraries' million objects
        libraries = {"python": platform.python_version(), **engine.loaded.libraries}
        shown = {key: value for key, value in engine.loaded.settings.items() if key != "place"}
        return Ready(replace(engine.loaded, settings=shown, libraries=libraries), engine.alphabet)

    def call(self, module: str, function: str, *arguments: Any) -> Any:
        return getattr(import_module(module), function)(*arguments)

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        return self._engine.encode(prompts, template_args)

    def run(self, job: Job) -> Measured:
        cpu_before = time.process_time()
        if job.case != self._case:
            self._case = job.case
            self._engine.reset()
            release_freed_memory()
        if job.case.batch_size:  # a load test's may be endless
            job = replace(job, requests=list(job.requests))
        self._engine.prepare(job)
        gc.collect()
        self._engine.memory.start()
        origin = time.perf_counter()
        outcome = self._engine.run(job, self._progress)
        peak = self._engine.memory.stop()
        wait_until_quiet(time.process_time, _QUIET_SECONDS)
        outcome.traces = (trace.since(origin) for trace in outcome.traces)
        cpu_s = time.process_time() - cpu_before + outcome.child_cpu_s
        return Measured(outcome, peak, cpu_s, self._engine.take_notices())


def _portable(error: Exception) -> Exception:
    """The error as one of ours, since the parent must not import a library to unpickle its own."""
    if isinstance(error, MeasureError):
        return error
    causes = [cause for cause in (error, error.__cause__) if cause]
    if any(isinstance(cause, MemoryError) or tells_of_no_memory(str(cause)) for cause in causes):
        return MeasureError("out_of_memory", f"out of memory: {one_line(causes[-1])}")
    if isinstance(error, InputError):
        return error
    return MeasureError("error", f"{type(error).__name__}: {one_line(error)}")


def serve(descriptor: int) -> None:
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, kill this process first
    channel = Connection(descriptor)
    host = Host(lambda text: channel.send(("progress", text)))
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = channel.recv()
            try:
                result = getattr(host, method)(*arguments)
                if isinstance(result, Measured):
                    traces, result.outcome.traces = iter(result.outcome.traces), []
                    while some := list(islice(traces, _TRACES_A_MESSAGE)):
                        channel.send(("traces", some))
                channel.send(("result", result))
            except Exception as error:
                if not isinstance(error, ChildDied):  # whose own last words are wanted
                    traceback.print_exc()
                channel.send(("error", _portable(error)))
