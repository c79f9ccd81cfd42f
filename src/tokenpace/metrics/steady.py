"""Throughput with a trial's ramp-up and drain left out. docs/capacity.md gives the reasoning."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from tokenpace.metrics.formulas import Floats, arrivals, completed, latency
from tokenpace.metrics.overload import Backlog, backlog
from tokenpace.metrics.timeline import Timeline, timeline
from tokenpace.records import Trial

_MOST_STRETCHES = 10
_LEAST_OPEN_LOOP = 1.4  # the shortest usable open-loop trial, in median request or conversation durations
_LEAST_WINDOW = 0.5  # the shortest usable closed-loop window, in median request durations
_NEARLY_AS_LONG = 0.75  # A trial is used if it has this fraction of the longest trial's request count.
_GROWING_VOTE = 0.5  # the share of a row's trials whose queue must grow
_NO_RISE = 0.001  # seconds of delay, for each second of the trial


@dataclass(frozen=True)
class Steady:
    """A row's steady state."""

    token_rates: list[float]  # tokens a second, in consecutive windows of its trials
    request_rates: list[float]
    shortfall: float = 0.0  # the share by which both may be too high, if delays rose without showing overload

    @property
    def tokens_per_s(self) -> float:
        return fmean(self.token_rates)

    @property
    def requests_per_s(self) -> float:
        return fmean(self.request_rates)


@dataclass(frozen=True)
class _TrialRates:
    """One trial's contribution to a row's steady-state rates."""

    token_rates: list[float]
    request_rates: list[float]
    rise: float | None = None  # latency growth per second, in an open loop that the server kept up with


def is_overloaded(trials: Sequence[Trial]) -> bool:
    """Return whether a backlog kept growing in at least half of the longest trials. Only an open loop has one."""
    found = [one.is_growing for trial in _longest(trials) if (one := _backlog(trial))]
    return bool(found) and fmean(found) >= _GROWING_VOTE


def steady_state(trials: Sequence[Trial], think_time: float = 0) -> Steady | None:
    """Return the steady state of a row's trials, or None if they were too short to have one."""
    overloaded = is_overloaded(trials)
    found: list[_TrialRates] = []
    for trial in _longest(trials):
        # The rates are cached and the timeline is not, since one of a million requests takes 40 MB.
        if (key := f"steady rates/{overloaded}/{think_time}") not in trial.cache:
            trial.cache[key] = _trial_rates(trial, overloaded, think_time)
        found.append(trial.cache[key])
    token_rates = [rate for one in found for rate in one.token_rates]
    request_rates = [rate for one in found for rate in one.request_rates]
    rises = [one.rise for one in found if one.rise is not None]
    rise = fmean(rises) if rises and fmean(rises) > _NO_RISE else 0.0
    return Steady(token_rates, request_rates, rise / (1 + rise)) if any(token_rates) else None


def _trial_rates(trial: Trial, is_row_overloaded: bool, think_time: float) -> _TrialRates:
    if trial.case.concurrency == len(arrivals(trial)) == 1 and not trial.partial and (requests := completed(trial)):
        # A lone user has no ramp-up and no drain, so one request or conversation is steady already.
        seconds = float((latency(requests) + think_time).sum())
        return _TrialRates([float(requests.generated_tokens.sum()) / seconds], [len(requests) / seconds])
    queue, line = _backlog(trial), timeline(trial)
    if not line:
        return _TrialRates([], [])
    if line.offered_s is None:
        rates = _closed_loop(line, trial.case.concurrency or 1, think_time)
    elif is_row_overloaded:
        rates = _at_capacity(line, queue) if queue and queue.is_growing else []
    elif queue and _is_long_enough(trial, line):
        # What comes out of a server that keeps up is what goes in, and that is known without the arrivals' noise.
        rate = len(line.tokens) / line.offered_s
        return _TrialRates([rate * float(part.mean()) for part in _stretches(line.tokens)], [rate], queue.rise)
    else:
        rates = []
    return _TrialRates(rates, [rate / float(line.tokens.mean()) for rate in rates])


def _longest(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that are nearly as long as the longest. Shorter ones had not reached a steady state."""
    most = max((len(trial.traces) for trial in trials), default=0)
    return [trial for trial in trials if len(trial.traces) >= _NEARLY_AS_LONG * most]


def _backlog(trial: Trial) -> Backlog | None:
    if "backlog" not in trial.cache:
        line = timeline(trial) if trial.case.rate or trial.case.speed else None
        trial.cache["backlog"] = line and backlog(line)
    found: Backlog | None = trial.cache["backlog"]
    return found


def _is_long_enough(trial: Trial, line: Timeline) -> bool:
    """Return whether arrivals lasted long enough for the number of requests in flight to level off."""
    if trial.partial and line.traces[0].turn:
        return False  # Its conversations lack their later turns.
    return bool((line.offered_s or 0) >= _LEAST_OPEN_LOOP * np.median(line.visit_ends - line.visit_starts))


def _stretches(values: Floats) -> list[Floats]:
    return np.array_split(values, min(_MOST_STRETCHES, len(values)))


def _edges(begin: float, end: float, shortest: float) -> Floats:
    """Return the boundaries that split a time range into equal windows, none much shorter than `shortest`."""
    return np.linspace(begin, end, 1 + int(np.clip(round((end - begin) / max(shortest, 1e-9)), 1, _MOST_STRETCHES)))


def _at_capacity(line: Timeline, queue: Backlog) -> list[float]:
    """Return the tokens per second in consecutive windows of the time when the server had a backlog."""
    edges = _edges(queue.since, queue.until, float(np.median(line.ends - line.first_ticks)))
    return list(map(float, np.diff(line.tokens_by(edges)) / np.diff(edges)))


def _closed_loop(line: Timeline, users: int, think_time: float) -> list[float]:
    """Return a closed loop's steady tokens per second, for consecutive groups of requests, by Little's law.

    The rate is the mean number of active users times one user's token rate. Counting the tokens that arrive in a window
    would depend on where it cuts the waves in which requests move, and would over-represent short answers.
    """
    if len(line.visit_ends) <= users:
        return []
    typical = float(np.median(line.ends - line.starts)) + think_time
    begin, end = float(np.sort(line.visit_ends)[users - 1]), line.drain + think_time - typical
    counted = np.flatnonzero((line.starts >= line.visit_starts[users]) & (line.starts <= end))
    if end - begin <= _LEAST_WINDOW * typical or not len(counted):
        return []
    at_work = np.sum(np.clip(line.ends + think_time, begin, end) - np.clip(line.starts, begin, end)) / (end - begin)
    # The drain speeds up the requests that are still under way, so they are taken to have kept their earlier pace.
    seconds = line.first_ticks - line.starts + line.decode_seconds_at_pace_before(line.drain + think_time) + think_time
    stretches = np.array_split(counted, min(len(counted), max(2, len(_edges(begin, end, typical)) - 1)))
    paces = np.array([line.tokens[part].sum() / seconds[part].sum() for part in stretches])
    overall = at_work * line.tokens[counted].sum() / seconds[counted].sum()
    return list(map(float, overall * paces / paces.mean()))
