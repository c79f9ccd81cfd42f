"""Detects whether a server kept up with an open-loop load, in which requests arrive at a set rate.

Random arrivals pile up now and then in front of any server, so rising latency alone does not show overload. But a
server that has room works through such a pile faster than the average rate of arrivals, and an overloaded one cannot.
"""

from dataclasses import dataclass

import numpy as np

from tokenpace.metrics.formulas import Floats
from tokenpace.metrics.timeline import Timeline

_LEAST_REQUESTS = 4
_AS_PROMPT = 1.05  # A request was served promptly if its latency is within this factor of the first requests'.
_LEAST_RISE = 0.02  # seconds of delay, for each second of the trial
_KEEPS_UP = 0.98  # the fraction of the offered token rate that a server must deliver
_LEAST_STRETCH = 0.25  # the fraction of the trial for which a backlog must last to count as overload


@dataclass(frozen=True)
class Backlog:
    """The queueing delay in one open-loop trial."""

    rise: float  # the growth of request latency, in seconds for each second of the trial
    since: float  # From here to `until`, no request was served as promptly as the first ones were.
    until: float
    is_growing: bool


def backlog(line: Timeline) -> Backlog | None:
    """Return an open-loop trial's backlog and whether it was growing, or None if too few requests arrived."""
    assert line.offered_s is not None
    count = int(np.searchsorted(line.starts, line.last_arrival, side="right"))
    if count < _LEAST_REQUESTS or not line.offered_s:
        return None
    starts, delays = line.starts[:count], _delays(line)[:count]
    early, late = slice(max(2, count // 8)), slice(count // 2, None)
    usual = np.median(delays[early])
    seconds = np.median(starts[late]) - np.median(starts[early])
    rise = float((np.median(delays[late]) - usual) / seconds) if seconds else 0.0

    # A server whose latency depends on its load takes a while to settle, so the first part is never counted.
    ramp_up = min(np.median(line.visit_ends - line.visit_starts), line.offered_s / 2)
    # A request that ended after the last arrival met less load, so it does not show that the server had caught up.
    was_prompt = (delays <= _AS_PROMPT * usual) & (line.ends[:count] <= line.last_arrival)
    was_prompt[1:] |= np.maximum.accumulate(line.ends[: count - 1]) <= starts[1:]  # It found the server idle.
    last_prompt = np.max(starts, where=was_prompt, initial=line.origin)
    # Both ends are moments at which an answer began, so that the stretch holds whole requests' worth of work.
    beginnings = np.sort(line.first_ticks[:count])
    place = min(count - 1, int(np.searchsorted(beginnings, max(line.origin + ramp_up, last_prompt), side="right")))
    since, until = float(beginnings[place]), float(beginnings[-1])
    if rise < _LEAST_RISE or until - since < _LEAST_STRETCH * line.offered_s:
        return Backlog(rise, since, until, False)
    before, after = line.tokens_by(np.array([since, until]))
    served, offered = (after - before) / (until - since), line.tokens.sum() / line.offered_s
    return Backlog(rise, since, until, bool(served < _KEEPS_UP * offered))


def _delays(line: Timeline) -> Floats:
    """Return each request's latency, scaled to an answer of the mean length.

    Where possible, decode speed is taken from before the last arrival, since the load falls after that.
    """
    steps = line.decode_seconds_at_pace_before(line.last_arrival) / np.maximum(1, line.tokens - 1)
    delays: Floats = line.first_ticks - line.starts + steps * (line.tokens.mean() - 1)
    return delays
