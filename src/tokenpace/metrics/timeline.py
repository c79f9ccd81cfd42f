"""A load test's completed requests as columns of numbers, for the figures that depend on when things happened."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from tokenpace.metrics.formulas import Floats, arrivals, completed
from tokenpace.records import Trace, Trial


@dataclass(frozen=True)
class Timeline:
    """One trial. Its arrays have an entry for each completed request, in the order that they started."""

    traces: list[Trace]
    starts: Floats
    first_ticks: Floats
    ends: Floats
    tokens: Floats
    origin: float  # when the first request started
    last_arrival: float  # when the last one did, or with conversations, the last of those
    offered_s: float | None  # in an open loop, the time that the arrivals stand for
    visit_starts: Floats  # A visit is a conversation, or else a lone request.
    visit_ends: Floats

    def tokens_by(self, moments: Floats) -> Floats:
        """How many tokens had arrived by each of these moments."""
        total = np.array([self.tokens[self.ends <= moment].sum() for moment in moments])
        for place, moment in enumerate(moments):
            for index in np.flatnonzero((self.first_ticks <= moment) & (moment < self.ends)):
                trace = self.traces[index]
                ticks = int(np.searchsorted(trace.ticks, moment, side="right"))
                total[place] += sum(trace.tick_tokens[:ticks]) if trace.tick_tokens else ticks
        return total

    def decode_seconds_at_pace_before(self, moment: float) -> Floats:
        """How long each request decoded or, if it was doing so at a moment, would have at the pace it had till then."""
        seconds = self.ends - self.first_ticks
        for index in np.flatnonzero((self.first_ticks < moment) & (moment < self.ends)):
            trace = self.traces[index]
            ticks = int(np.searchsorted(trace.ticks, moment))
            if tokens := sum(trace.tick_tokens[1:ticks]) if trace.tick_tokens else ticks - 1:
                seconds[index] = (trace.ticks[ticks - 1] - trace.ticks[0]) * trace.decoded_tokens / tokens
        return seconds


def timeline(trial: Trial) -> Timeline | None:
    """Lay a trial out in time, or return None if it has too few requests for that."""
    trial = _before_the_cut(trial)
    traces, arrived = sorted(completed(trial), key=lambda trace: trace.start), arrivals(trial)
    if len(traces) < 2 or len(arrived) < 2:
        return None
    origin, last = min(trace.start for trace in arrived), max(trace.start for trace in arrived)
    offered_s = None
    if trial.case.rate:
        offered_s = len(arrived) / trial.case.rate
    elif trial.case.speed:
        offered_s = (last - origin) * len(arrived) / (len(arrived) - 1)  # N arrivals span only N-1 gaps.
    starts, ends = _column(trace.start for trace in traces), _column(trace.ticks[-1] for trace in traces)
    first_ticks = _column(trace.ticks[0] for trace in traces)
    tokens = _column(trace.generated_tokens for trace in traces)
    visits = _conversation_spans(traces) if traces[0].turn else (starts, ends)
    return Timeline(traces, starts, first_ticks, ends, tokens, origin, last, offered_s, *visits)


def _before_the_cut(trial: Trial) -> Trial:
    """Of a trial that was cut short, keep the requests that started before any that never finished.

    Those after it are only the quick ones.
    """
    cut = min((trace.start for trace in trial.traces if trace.end == "unfinished"), default=None)
    return trial if cut is None else replace(trial, traces=[trace for trace in trial.traces if trace.start < cut])


def _conversation_spans(traces: list[Trace]) -> tuple[Floats, Floats]:
    starts: dict[int | None, float] = {}
    ends: dict[int | None, float] = {}
    for trace in traces:
        starts.setdefault(trace.conversation, trace.start)
        ends[trace.conversation] = trace.ticks[-1]
    return _column(starts.values()), _column(ends.values())


def _column(values: Iterable[float]) -> Floats:
    return np.fromiter(values, np.float64)
