"""Cuts two trials of the same work into matching time slices. A whole trial, which was never paused, is one slice."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tokenpace.metrics.formulas import Floats, completed
from tokenpace.metrics.table import Metric
from tokenpace.metrics.values import of_trial
from tokenpace.records import Trial

Mask = NDArray[np.bool_]

_MOST_LOST = 0.1  # A slice counts as interrupted if other processes took more than this fraction of its time.


class PairedSlices(NamedTuple):
    """The time slices of two trials that had the same prompts."""

    round: int
    times: Floats  # a row for each slice, with the baseline's seconds and the variant's
    calm: Mask  # for each slice, whether both variants ran it without being interrupted by other processes


def paired_slices(metric: Metric, baseline: Sequence[Trial], variant: Sequence[Trial]) -> list[PairedSlices]:
    """Return the slices of each pair of trials that has this metric, in the order that they ran."""
    twins = {(trial.round, trial.index): trial for trial in variant}
    pairs = [(trial, twins[key]) for trial in baseline if (key := (trial.round, trial.index)) in twins]
    found = []
    for first, second in pairs:
        # Cached, because every pair is analysed again after each new trial.
        if (name := f"slices of {metric.name} against {first.variant}") not in second.cache:
            second.cache[name] = _matched(metric, first, second)
        found.append(cast("PairedSlices | None", second.cache[name]))
    return [one for one in found if one]


def _matched(metric: Metric, first: Trial, second: Trial) -> PairedSlices | None:
    """Return two trials' matching slices, or None if the metric cannot be compared between them.

    If the slices do not match, as when answers differ in length, each trial is treated as a single slice.
    """
    values = of_trial(metric.name, first), of_trial(metric.name, second)
    if not (values[0] and values[1]) or min(values[0], values[1]) < 0:
        return None
    speedup = values[0] / values[1] if metric.lower_is_better else values[1] / values[0]
    whole = PairedSlices(first.round, np.array([[speedup, 1.0]]), np.array([True]))
    if not first.turns:
        return whole
    has_failures = any(trace.error for trace in (*first.traces, *second.traces))
    if has_failures or (first.prefill_only and metric.phase != "prefill"):
        return None
    by_turns = _slices_match(first, second)
    (times, calm), (other_times, other_calm) = _slices(metric, first, by_turns), _slices(metric, second, by_turns)
    if metric.per_request or not np.array_equal(counted := times > 0, other_times > 0):
        return whole._replace(calm=np.array([calm.all() and other_calm.all()]))
    # Scale the variant's times so that the totals give the metric's own ratio, which allows for its token counts.
    scale = times.sum() / speedup / other_times.sum()
    both = np.column_stack([times, other_times * scale])
    return PairedSlices(first.round, both[counted], (calm & other_calm)[counted])


def _slices_match(first: Trial, second: Trial) -> bool:
    """Return whether each slice of one trial did the same part of the work as that slice of the other."""
    turns, others = first.turns or [], second.turns or []
    return len(turns) == len(others) and not any(turn.by_timer for turn in turns + others)


def _slices(metric: Metric, trial: Trial, by_turns: bool) -> tuple[Floats, Mask]:
    """Return the seconds that each slice of a trial adds to a metric's time, and which slices were undisturbed.

    The slices are those between the trial's pauses, or else those between consecutive token arrivals.
    """
    traces, turns = completed(trial), trial.turns or []
    leaders = traces[:: trial.case.batch_size or 1]  # The rest of a batch has the same ticks.
    ends = [min(trace.start for trace in traces), max(trace.ticks[-1] for trace in traces)]
    ticks = np.unique(np.concatenate([ends, *(trace.ticks for trace in leaders)]))
    starts = [0.0, *(turn.end for turn in turns)]
    moments = np.array(starts) if by_turns else ticks
    spans = {
        "prefill": [(trace.start, trace.ticks[0]) for trace in traces],
        "decode": [(trace.ticks[0], trace.ticks[-1]) for trace in traces],
    }
    seconds = _covered_between(moments, spans.get(metric.phase or "", [(ends[0], ends[1])]))
    lost = np.diff(np.interp(moments, starts, np.cumsum([0.0, *(turn.lost_s for turn in turns)])))
    calm = lost <= _MOST_LOST * np.diff(moments)
    counted = (seconds > 0) | by_turns
    return seconds[counted], calm[counted]


def _covered_between(moments: Floats, spans: Sequence[tuple[float, float]]) -> Floats:
    """Return, for each pair of consecutive moments, the seconds between them that any span covers."""
    edges, totals = [-np.inf], [0.0]
    for start, end in sorted(spans):
        if end > (start := max(start, edges[-1])):
            edges += [start, end]
            totals += [totals[-1], totals[-1] + end - start]
    return np.diff(np.interp(moments, edges[1:] or [0.0], totals[1:] or [0.0]))
