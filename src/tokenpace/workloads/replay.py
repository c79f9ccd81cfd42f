"""The workload of `load --trace`: a trial is the whole trace, at the case's speed."""

from array import array

import numpy as np
from numpy.typing import NDArray

from tokenpace.errors import MeasureError
from tokenpace.prompts.traffic_trace import TraceRequests, TrafficTrace
from tokenpace.records import Case, Job, Notice, first_few, notice
from tokenpace.worker.handle import Worker
from tokenpace.workloads import Notify
from tokenpace.workloads.server_prompts import ServerPrompts, lexicon_of

_NAMED_LINES = 10


class Replay:
    """Makes jobs of a trace's rows, with synthetic text of their lengths."""

    def __init__(self, trace: TrafficTrace, prompts: ServerPrompts, notify: Notify) -> None:
        self._trace = trace
        self._prompts = prompts
        self._notify = notify

    def warm_ups(self, worker: Worker, case: Case, key: str, count: int) -> list[Job]:
        return [Job(case, self._prompts.warm_up(worker, case, key, count))] if count else []

    def job(self, worker: Worker, case: Case, key: str) -> Job:
        trace, lexicon = self._trace, lexicon_of(worker)
        rows = self._fitting_rows(worker)
        if short := int(np.sum(np.asarray(trace.input_tokens)[rows] < lexicon.least)):
            self._notify(Notice("longer_prompt.trace", {"count": short, "shortest": lexicon.least}, worker.variant))
        arrivals = np.asarray(trace.arrivals)[rows]
        due = array("d", ((arrivals - arrivals[0]) / case.level).tobytes())
        requests = TraceRequests(trace, rows, lexicon, self._prompts.new_seed(worker, case, key))
        return Job(case, requests, due=due)

    def _fitting_rows(self, worker: Worker) -> "array[int]":
        """Return the rows that fit the server's context. The others are named, and never cut to fit."""
        trace, context = self._trace, worker.loaded.context_tokens
        inputs = np.asarray(trace.input_tokens)
        fits = inputs + np.asarray(trace.output_tokens) <= (context or np.inf)
        if not fits.any():
            raise MeasureError("too_long", f"no row of the trace fits the server's context of {context:,}")
        if not fits.all():
            lines = np.sort(np.asarray(trace.lines)[~fits])
            share = float(inputs[~fits].sum() / inputs.sum())
            fields = _first_lines(lines) | {"context": context, "share": share}
            self._notify(Notice("rows_skipped.past_context", fields | {"total": len(trace)}, worker.variant))
        return array("I", np.flatnonzero(fits).astype(np.uint32).tobytes())


def trace_notices(trace: TrafficTrace) -> list[Notice]:
    """Return the warnings about a trace file: skipped rows, unsorted rows and coarse timestamps."""
    notices = [Notice(f"rows_skipped.{reason}", _first_lines(lines)) for reason, lines in trace.left_out.items()]
    if trace.was_unsorted:
        notices.append(notice("unsorted_trace"))
    if trace.coarse_step_s:
        notices.append(notice("coarse_timestamps", step=trace.coarse_step_s))
    return notices


def _first_lines(lines: "array[int] | NDArray[np.uint32]") -> dict[str, object]:
    """Return a warning's fields: the first few of these line numbers, and their total count."""
    return first_few([f"line {line}" for line in lines[:_NAMED_LINES]]) | {"count": len(lines)}
