"""The workload of `load --trace`: a trial is the whole trace, at the case's speed."""

from array import array

import numpy as np

from tokenpace.errors import MeasureError
from tokenpace.prompts.replay import TraceRequests
from tokenpace.prompts.traffic import TrafficTrace
from tokenpace.records import Case, Job, Notice, first_few, notice
from tokenpace.worker.handle import Worker
from tokenpace.workloads import Notify
from tokenpace.workloads.server_prompts import ServerPrompts, lexicon_of

_NAMED_LINES = 10


class Replay:
    def __init__(self, trace: TrafficTrace, prompts: ServerPrompts, notify: Notify) -> None:
        self._trace = trace
        self._prompts = prompts
        self._notify = notify

    def warm_ups(self, worker: Worker, case: Case, key: str, count: int) -> list[Job]:
        return [Job(case, self._prompts.warm_up(worker, case, key, count))] if count else []

    def job(self, worker: Worker, case: Case, key: str) -> Job:
        trace, lexicon = self._trace, lexicon_of(worker)
        rows = self._fitting_rows(worker)
        if short := int(np.sum(np.asarray(trace.input_tokens.read())[rows] < lexicon.least)):
            self._notify(Notice("longer_prompt.trace", {"count": short, "shortest": lexicon.least}, worker.variant))
        arrivals = np.asarray(trace.arrivals.read())[rows]
        due = array("d", ((arrivals - arrivals[0]) / case.level).tobytes())
        requests = TraceRequests(trace, rows, lexicon, self._prompts.seed(worker, case, key))
        return Job(case, requests, due=due)

    def _fitting_rows(self, worker: Worker) -> "array[int]":
        """The rows that fit the server's context. The others are named, and never cut to fit."""
        trace, context = self._trace, worker.loaded.context_tokens
        inputs = np.asarray(trace.input_tokens.read())
        fits = inputs + np.asarray(trace.output_tokens.read()) <= (context or np.inf)
        if not fits.any():
            raise MeasureError("too_long", f"no row of the trace fits the server's context of {context:,}")
        if not fits.all():
            lines = np.sort(np.asarray(trace.lines.read())[~fits])
            share = float(inputs[~fits].sum() / inputs.sum())
            fields = _named(lines[:_NAMED_LINES].tolist(), len(lines)) | {"context": context, "share": share}
            self._notify(Notice("rows_skipped.past_context", fields | {"total": len(trace)}, worker.variant))
        return array("I", np.flatnonzero(fits).astype(np.uint32).tobytes())


def trace_notices(trace: TrafficTrace) -> list[Notice]:
    """What a reader of the figures must know of how the trace's file was taken."""
    notices = [
        Notice(f"rows_skipped.{reason}", _named(lines[:_NAMED_LINES].tolist(), len(lines)))
        for reason, lines in trace.left_out.items()
    ]
    if trace.was_unsorted:
        notices.append(notice("unsorted_trace"))
    if trace.coarse_step_s:
        notices.append(notice("coarse_timestamps", step=trace.coarse_step_s))
    return notices


def _named(first_lines: list[int], count: int) -> dict[str, object]:
    return first_few([f"line {line}" for line in first_lines]) | {"count": count}
