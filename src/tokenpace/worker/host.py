"""The worker's side: holds one engine and answers the parent's calls."""

import gc
import platform
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path

from tokenpace.engines import Engine
from tokenpace.engines.memory import release_freed_memory
from tokenpace.engines.quiet import wait_until_quiet
from tokenpace.errors import ChildDied, InputError, MeasureError, one_line, tells_of_no_memory
from tokenpace.meters import Meter
from tokenpace.meters.cpu import CoreUse, Growth
from tokenpace.records import Case, Job, Loaded, Settings, Trial
from tokenpace.worker.protocol import (
    Call,
    Encode,
    Failed,
    GetAlphabet,
    Invoke,
    Load,
    Progress,
    Reply,
    Result,
    Traces,
    Value,
)

_TRACES_A_MESSAGE = 256
_QUIET_SECONDS = 0.005


class Host:
    engine: Engine

    def __init__(self, send: Callable[[Reply], None]) -> None:
        self._send = send
        self._case: Case | None = None

    def answer(self, call: Call) -> Result:
        match call:
            case Load():
                return self._load(call.engine, call.settings)
            case Job():
                return self._run(call)
            case Encode():
                return Value(self.engine.encode(call.prompts, call.template_args))
            case GetAlphabet():
                return Value(self.engine.alphabet)
            case Invoke():
                return Value(getattr(import_module(call.module), call.function)(*call.arguments))

    def _progress(self, text: str) -> None:
        self._send(Progress(text))

    def _load(self, module: str, settings: Settings) -> Loaded:
        gc.disable()  # collections would take a good part of the libraries' import time
        try:
            self.engine = import_module(module).load(settings, self._progress)
        except ImportError as error:
            raise InputError(f"a package is missing from this variant's Python: {one_line(error)}") from error
        finally:
            gc.enable()
        gc.collect()
        gc.freeze()  # so that no trial pays for a collection of the libraries' million objects
        loaded: Loaded = self.engine.loaded
        shown = {key: value for key, value in loaded.settings.items() if key != "place"}
        return replace(loaded, settings=shown, libraries={"python": platform.python_version(), **loaded.libraries})

    def _run(self, job: Job) -> Trial:
        if job.case != self._case:
            self._case = job.case
            self.engine.reset()
            release_freed_memory()
        if job.case.batch_size:  # prompts are drawn off the clock, except a load test's, which may be endless
            job = replace(job, requests=list(job.requests))
        self.engine.prepare(job)
        gc.collect()
        meters: list[Meter] = [CoreUse(), Growth("worker_cpu_s", time.process_time)]
        for meter in meters:
            meter.start()
        self.engine.memory.start()
        origin = time.perf_counter()
        outcome = self.engine.run(job, self._progress)
        peak = self.engine.memory.stop()
        readings = {name: value for meter in meters for name, value in meter.stop().items()}
        readings |= {"peak_memory_bytes": peak} if peak is not None else {}
        readings |= {"compile_s": outcome.compile_s} if outcome.compile_s else {}
        readings["worker_cpu_s"] += outcome.child_cpu_s
        if lag := outcome.lag:
            readings |= {"client_lag_mean_s": lag.mean, "client_lag_p99_s": lag.p99, "client_cores": lag.busy}
        wait_until_quiet(time.process_time, _QUIET_SECONDS)
        traces = (trace.since(origin) for trace in outcome.traces)
        while some := list(islice(traces, _TRACES_A_MESSAGE)):
            self._send(Traces(some))
        for notice in self.engine.take_notices():
            self._send(notice)
        return Trial("", job.case, [], readings=readings)


def _as_ours(error: Exception) -> InputError | MeasureError:
    """Turn any error into one of our two kinds."""
    if isinstance(error, MeasureError):
        return error
    causes = [cause for cause in (error, error.__cause__) if cause]
    if any(isinstance(cause, MemoryError) or tells_of_no_memory(str(cause)) for cause in causes):
        return MeasureError("out_of_memory", f"out of memory: {one_line(causes[-1])}")
    if isinstance(error, InputError):
        return error
    return MeasureError("error", f"{type(error).__name__}: {one_line(error)}")


def serve(descriptor: int) -> None:
    """Answer calls until the parent hangs up."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, kill this process first
    channel = Connection(descriptor)
    host = Host(channel.send)
    with suppress(EOFError, ConnectionError):
        while True:
            call = channel.recv()
            try:
                channel.send(host.answer(call))
            except Exception as error:
                if not isinstance(error, ChildDied):  # a traceback would bury the child's own last words
                    traceback.print_exc()
                channel.send(Failed.of(_as_ours(error)))
