"""A load test's completed requests as columns of numbers, for the figures that depend on when things happened."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tokenpace.metrics.formulas import Floats, arrivals, completed
from tokenpace.metrics.requests import Requests
from tokenpace.records import Trial


@dataclass(frozen=True)
class Timeline:
    """One trial. Its arrays have an entry for each completed request, in the order that they started."""

    traces: Requests
    starts: Floats
    first_ticks: Floats
    ends: Floats
    tokens: Floats
    origin: float  # when the first request started
    last_arrival: float  # when the last request started or, with conversations, the last conversation
    offered_s: float | None  # in an open loop, the number of arrivals divided by the arrival rate
    visit_starts: Floats  # A visit is a conversation, or else a lone request.
    visit_ends: Floats
    drain: float  # in a closed loop, when a user first ended and was not replaced

    def tokens_by(self, moments: Floats) -> Floats:
        """Return how many tokens had arrived by each of these moments."""
        total = np.array([self.tokens[self.ends <= moment].sum() for moment in moments])
        for place, moment in enumerate(moments):
            for index in np.flatnonzero((self.first_ticks <= moment) & (moment < self.ends)):
                trace = self.traces[index]
                ticks = int(np.searchsorted(trace.ticks, moment, side="right"))
                total[place] += sum(trace.tick_tokens[:ticks]) if trace.tick_tokens else ticks
        return total

    def decode_seconds_at_pace_before(self, moment: float) -> Floats:
        """Return each request's decode time, extrapolating from its earlier speed if it was decoding at `moment`."""
        seconds = self.ends - self.first_ticks
        for index in np.flatnonzero((self.first_ticks < moment) & (moment < self.ends)):
            trace = self.traces[index]
            ticks = int(np.searchsorted(trace.ticks, moment))
            if tokens := sum(trace.tick_tokens[1:ticks]) if trace.tick_tokens else ticks - 1:
                seconds[index] = (trace.ticks[ticks - 1] - trace.ticks[0]) * trace.decoded_tokens / tokens
        return seconds


def timeline(trial: Trial) -> Timeline | None:
    """Return a trial's `Timeline`, or None if it has fewer than two completed requests or arrivals."""
    trial = _before_the_cut(trial)
    traces, arrived = completed(trial).by_start(), arrivals(trial).start
    if len(traces) < 2 or len(arrived) < 2:
        return None
    origin, last = float(arrived.min()), float(arrived.max())
    offered_s = None
    if trial.case.rate:
        offered_s = len(arrived) / trial.case.rate
    elif trial.case.speed:
        offered_s = (last - origin) * len(arrived) / (len(arrived) - 1)  # N arrivals span only N-1 gaps.
    starts, ends = traces.start, traces.last_tick
    firsts, lasts = _conversation_spans(traces.conversation) if traces[0].turn else (slice(None), slice(None))
    drain = _drain(arrivals(trial), ends[lasts], traces.client[lasts]) if offered_s is None else last
    tokens, visits = traces.generated_tokens, (starts[firsts], ends[lasts])
    return Timeline(traces, starts, traces.first_tick, ends, tokens, origin, last, offered_s, *visits, drain)


def _drain(arrived: Requests, visit_ends: Floats, visit_clients: Floats) -> float:
    """Return when concurrency began to fall: the first end of a visit after its own client's last arrival."""
    clients = arrived.client.astype(np.intp)
    last_arrivals = np.full(1 + int(max(clients.max(), visit_clients.max())), -np.inf)
    np.maximum.at(last_arrivals, clients, arrived.start)
    is_unreplaced = visit_ends > last_arrivals[visit_clients.astype(np.intp)]
    return float(np.min(visit_ends, where=is_unreplaced, initial=visit_ends.max()))


def _before_the_cut(trial: Trial) -> Trial:
    """Of a trial that was cut short, keep the requests that started before any that never finished.

    Of the later requests only the fast ones finished, so they would bias the figures.
    """
    sent = Requests.of(trial.traces)
    unfinished = sent.where(sent.is_unfinished)
    return replace(trial, traces=sent.where(sent.start < unfinished.start.min())) if unfinished else trial


def _conversation_spans(conversations: Floats) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices of each conversation's first and last requests, ordered by the conversations' starts."""
    firsts = np.unique(conversations, return_index=True)[1]
    lasts = len(conversations) - 1 - np.unique(conversations[::-1], return_index=True)[1]
    order = np.argsort(firsts)
    return firsts[order], lasts[order]
