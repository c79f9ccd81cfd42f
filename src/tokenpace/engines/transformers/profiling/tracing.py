"""Runs a short job under torch.profiler, to learn what kind of work each part's time goes on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from tokenpace.engines import Progress
from tokenpace.engines.stopwatch import Stopwatch
from tokenpace.engines.transformers.engine import TransformersEngine
from tokenpace.engines.transformers.profiling.clocks import Clock, clock_for
from tokenpace.engines.transformers.profiling.operators import PREFIX, Event, operator_times
from tokenpace.engines.transformers.profiling.parts import Anatomy
from tokenpace.engines.transformers.profiling.timing import PartTimer, anatomy_of, run_timed
from tokenpace.errors import MeasureError
from tokenpace.records import Job
from tokenpace.records.profile import OperatorTimes, Part

# Half of the steps are traced. Each leaves thousands of events, which take longer to read than the step took to run.
_STEPS = 8
_NOT_WORK = ("profiler::", "[memory]", "[OutOfMemory]")


def trace(engine: TransformersEngine, progress: Progress, job: Job, trace_file: str | None) -> OperatorTimes:
    """Trace the prefill and first steps of a job's first batch. With a `trace_file`, save the trace for Perfetto."""
    if not hasattr(profile, "toggle_collection_dynamic"):
        raise MeasureError("error", f"profiling needs torch 2.5 or newer, and this is {torch.__version__}")
    if torch.autograd._profiler_enabled():
        raise MeasureError("error", "torch.profiler is already running in this process, and cannot run twice")
    job = replace(job, requests=list(job.requests)[: job.case.batch_size]).cut_to(1 + _STEPS)
    on_gpu = engine.devices[0].type == "cuda"
    profiler = profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu])
    timer = _RangeTimer(clock_for(engine.devices), anatomy_of(engine, job.case), None if on_gpu else profiler)
    engine.prepare(job)
    with profiler:
        run_timed(engine.batches, job, Stopwatch(progress), timer)
    progress("reading the trace")
    traced = [one.phase for one in timer.passes if one.parts]
    operators = operator_times(list(_events(profiler)), traced, on_gpu)
    if trace_file:
        profiler.export_chrome_trace(trace_file)
    return OperatorTimes("", job.case, timer.passes, operators, on_gpu)


class _RangeTimer(PartTimer):
    """Also names each profiled pass and each part in the trace.

    On a CPU it switches the profiler off for the other steps. On a GPU that would not stop the tracing of kernels, so
    every step is profiled there.
    """

    def __init__(self, clock: Clock, anatomy: Anatomy, switchable: Any) -> None:
        super().__init__(clock, anatomy, parity=0)
        self._switchable = switchable
        self._is_collecting = True
        self._ranges: list[Any] = []  # the pass's, and within it the part's

    def begin_pass(self) -> None:
        if self._switchable and self._is_collecting != self._is_profiled():
            self._is_collecting = self._is_profiled()
            self._switchable.toggle_collection_dynamic(self._is_collecting, [ProfilerActivity.CPU])
        if self._is_profiled():
            self._open_range("decode" if self._step else "prefill")
        super().begin_pass()

    def abandon_pass(self) -> None:
        self._close_ranges(keep=0)
        super().abandon_pass()

    def _is_profiled(self) -> bool:
        return not self._switchable or super()._is_profiled()

    def _switch(self, part: Part | None) -> None:
        self._close_ranges(keep=1)
        super()._switch(part)
        if part and self._ranges:
            self._open_range(part)

    def _open_range(self, name: str) -> None:
        self._ranges.append(record_function(PREFIX + name).__enter__())

    def _close_ranges(self, keep: int) -> None:
        while len(self._ranges) > keep:
            self._ranges.pop().__exit__(None, None, None)


def _events(profiler: Any) -> Iterator[Event]:
    """Read the profiler's raw events. Its `events()` builds a Python object of thirty fields for each, and a tree."""
    on_host = torch.autograd.DeviceType.CPU
    for event in profiler.profiler.kineto_results.events():
        name, is_kernel = event.name(), event.device_type() != on_host
        # A GPU's timeline repeats the host's named ranges, and those of the user's own are not operators.
        is_label = event.is_user_annotation() and (is_kernel or not name.startswith(PREFIX))
        if not (is_label or name.startswith(_NOT_WORK)):
            start = event.start_ns()
            yield Event(name, start, start + event.duration_ns(), event.correlation_id(), is_kernel)
