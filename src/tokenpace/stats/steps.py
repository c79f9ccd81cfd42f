"""Speedups from stepped trials, in which the variants took turns. docs/comparing.md gives the reasoning.

A speedup here is a ratio of total times, so a cost that falls on only some steps counts in full. No step is ever left
out for being slow: only for having shared its cores with another program, which the kernel reports apart from its time.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tokenpace.metrics.formulas import Floats, completed
from tokenpace.metrics.table import Metric
from tokenpace.metrics.values import of_trial
from tokenpace.records import Trial
from tokenpace.stats.intervals import Estimate, student_reach
from tokenpace.stats.speedups import ROUNDS_THAT_TELL, Speedup, process_reach

Mask = NDArray[np.bool_]

_HAND_OVER_SECONDS = 0.002  # what a turn loses to cold caches; benchmarks/verdicts.py measures it
_LEAST_SHRINKAGE = 0.2  # A virtual machine whose cores rest between turns can run slower however long the turns are.
_LEAST_TURN_SECONDS = 0.0005  # Less of a phase than this is only the moment between a tick and its pause.
_BLOCKS_A_TRIAL = 8
_MOST_LOST = 0.1  # of a step's time, before it counts as disturbed
_LEAST_KEPT = 0.1  # of a phase's time; with less, the machine is simply busy, and every step counts


class PairedSteps(NamedTuple):
    """The steps of two trials that took turns."""

    times: Floats  # a row for each step, with the two variants' seconds
    calm: Mask  # Neither variant was disturbed in it.
    in_prefill: Mask


def stepped(
    metric: Metric, baseline: Sequence[Trial], variant: Sequence[Trial], alpha: float, by_place: bool = True
) -> Speedup | None:
    """The ratio of the time that two variants took over the same steps. `by_place` is for `_undisturbed`."""
    twins = {(trial.round, trial.index): trial for trial in variant}
    pairs = [(trial, twins[key]) for trial in baseline if (key := (trial.round, trial.index)) in twins]
    pairs = [pair for pair in pairs if metric.phase == "prefill" or not pair[0].prefill_only]
    timed = [(first.round, steps) for first, second in pairs if (steps := _cached_steps(metric, first, second))]
    if not timed:
        return None
    rounds: dict[int, list[Floats]] = defaultdict(list)
    for (round, _), kept in zip(timed, _undisturbed([steps for _, steps in timed], by_place), strict=True):
        if len(kept):
            rounds[round].append(kept)
    totals = [np.concatenate(trials).sum(axis=0) for trials in rounds.values()]
    effective_rounds = _effective_count(np.array(totals))
    if effective_rounds > ROUNDS_THAT_TELL - 0.5:
        # Each round has new processes, so the spread of rounds holds the differences between processes too.
        overall = sampling = _ratio_of_totals(np.array(totals), alpha)
    else:
        # Each trial's steps are dealt out into blocks, so that every block has its share of prefill and of decoding.
        trials = [trial for one in rounds.values() for trial in one]
        blocks = max(1, _BLOCKS_A_TRIAL // len(trials))
        totals = [trial[first::blocks].sum(axis=0) for trial in trials for first in range(min(blocks, len(trial)))]
        sampling = _ratio_of_totals(np.array(totals), alpha)
        overall = sampling.widened(process_reach(effective_rounds, alpha))
    overall = _allowing_for_hand_overs(overall, [trial for pair in pairs for trial in pair])
    overall = _allowing_for_unequal_turns(overall, metric, pairs)
    return Speedup(sampling, overall, len(timed), alpha, len(totals), len(rounds), "steps")


def _undisturbed(pairs: Sequence[PairedSteps], by_place: bool) -> list[Floats]:
    """Each pair's calm steps, weighted so that prefill and decoding keep their shares of the whole.

    Otherwise a speedup of the whole would lean towards the phase that was disturbed less. With `by_place`, each
    place within a trial keeps its share too.
    """
    times, calm, in_prefill = map(np.concatenate, zip(*pairs, strict=True))
    weights, standing_in = np.ones(len(times)), np.concatenate(_standing_in(pairs)) if by_place else calm
    for phase in filter(np.any, (in_prefill, ~in_prefill)):
        if times[phase & calm].sum() > _LEAST_KEPT * times[phase].sum():
            weights[phase] = standing_in[phase] / standing_in[phase].mean()
    own_weights = np.split(weights, np.cumsum([len(pair.times) for pair in pairs[:-1]], dtype=int))
    return [(pair.times * own[:, None])[own > 0] for pair, own in zip(pairs, own_weights, strict=True)]


def _standing_in(pairs: Sequence[PairedSteps]) -> list[Floats]:
    """How many steps each step of each pair counts as. A disturbed one counts as none.

    A calm step stands in for the same step of the other trials. Long steps and short ones are not disturbed equally
    often, so a cost that falls on a few long ones would otherwise count for too much or too little.
    """
    by_length: dict[int, list[Mask]] = defaultdict(list)
    for pair in pairs:
        by_length[len(pair.calm)].append(pair.calm)
    worth = {length: len(alike) / np.maximum(1, np.sum(alike, axis=0)) for length, alike in by_length.items()}
    return [pair.calm * worth[len(pair.calm)] for pair in pairs]


def _allowing_for_hand_overs(estimate: Estimate, trials: Sequence[Trial]) -> Estimate:
    """Stretch an interval away from 1. Taking turns adds about the same time to both sides, which shrinks a ratio."""
    if not estimate.reach:
        return estimate
    share = max(_HAND_OVER_SECONDS * len(trial.turns) / trial.turns[-1].end for trial in trials if trial.turns)
    below, above = estimate.reach
    shrinkage = abs(estimate.centre) * min(max(share, _LEAST_SHRINKAGE), 1)
    return Estimate(estimate.centre, (below, above + shrinkage) if estimate.centre > 0 else (below + shrinkage, above))


def _allowing_for_unequal_turns(estimate: Estimate, metric: Metric, pairs: Sequence[tuple[Trial, Trial]]) -> Estimate:
    """Stretch an interval in favour of the side that lost the greater share of a metric's time to hand-overs."""
    if not estimate.reach or all(len(first.turns or ()) == len(second.turns or ()) for first, second in pairs):
        return estimate

    def share_lost(trials: Sequence[Trial]) -> float:
        seconds = np.concatenate([_steps(metric, trial, by_turns=True)[0] for trial in trials if completed(trial)])
        return _HAND_OVER_SECONDS * int((seconds > _LEAST_TURN_SECONDS).sum()) / float(seconds.sum())

    (below, above), (baseline, variant) = estimate.reach, map(share_lost, zip(*pairs, strict=True))
    return Estimate(estimate.centre, (below + max(0, baseline - variant), above + max(0, variant - baseline)))


def _ratio_of_totals(times: Floats, alpha: float) -> Estimate:
    """The log of the baseline's total time over the variant's, from independent rows that hold a time of each.

    The interval is Student's on the jackknife's error. Rows of unequal size count as fewer than they are.
    """
    total = times.sum(axis=0)
    centre = float(np.log(total[0] / total[1]))
    if len(times) < 2:
        return Estimate(centre, None)
    without_each = np.log((total[0] - times[:, 0]) / (total[1] - times[:, 1]))
    error = float(np.std(without_each)) * sqrt(len(times) - 1)
    reach = error * student_reach(max(2.0, _effective_count(times)), alpha)
    return Estimate(centre, (reach, reach))


def _effective_count(times: Floats) -> float:
    """How many rows of equal size would tell as much as these, by Kish's formula."""
    sizes = times.sum(axis=1)
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def _cached_steps(metric: Metric, first: Trial, second: Trial) -> PairedSteps | None:
    """Return `paired_steps`, worked out only once, since a policy asks for every pair again after each trial."""
    known = second.cache
    if (key := f"steps of {metric.name} against {first.variant}") not in known:
        known[key] = paired_steps(metric, first, second)
    return cast("PairedSteps | None", known[key])


def paired_steps(metric: Metric, first: Trial, second: Trial) -> PairedSteps | None:
    """Match the steps of two trials.

    Trials whose steps do not match, as when their answers differ in length, are one step.
    """
    values = of_trial(metric.name, first), of_trial(metric.name, second)
    has_failures = any(trace.error for trace in (*first.traces, *second.traces))
    if has_failures or not (values[0] and values[1]) or min(values[0], values[1]) < 0:
        return None
    speedup = values[0] / values[1] if metric.lower_is_better else values[1] / values[0]
    by_turns = _turns_match(first, second)
    times, calm, in_prefill = _steps(metric, first, by_turns)
    other_times, other_calm, _ = _steps(metric, second, by_turns)
    if len(times) != len(other_times) or metric.per_request:
        whole, is_calm = np.array([[times.sum(), times.sum() / speedup]]), calm.all() and other_calm.all()
        return PairedSteps(whole, np.array([is_calm]), np.array([False]))
    # Scale the variant's times so that the totals give the metric's own ratio, which allows for its token counts.
    scale = times.sum() / speedup / other_times.sum()
    counted = (times > 0) | (other_times > 0)
    both = np.column_stack([times, other_times * scale])
    return PairedSteps(both[counted], (calm & other_calm)[counted], in_prefill[counted])


def _turns_match(first: Trial, second: Trial) -> bool:
    """Whether each turn of one trial did the same part of the work as that turn of the other."""
    turns, others = first.turns or [], second.turns or []
    return len(turns) == len(others) and not any(turn.by_timer for turn in turns + others)


def _steps(metric: Metric, trial: Trial, by_turns: bool) -> tuple[Floats, Mask, Mask]:
    """The seconds that each step of a trial adds to a metric's time, which were undisturbed, and which are prefill.

    A step is a turn, or else the time from one tick to the next.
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
    in_prefill = _covered_between(moments, spans["prefill"]) > np.diff(moments) / 2
    lost = np.diff(np.interp(moments, starts, np.cumsum([0.0, *(turn.lost_s for turn in turns)])))
    calm = lost <= _MOST_LOST * np.diff(moments)
    counted = (seconds > 0) | by_turns
    return seconds[counted], calm[counted], in_prefill[counted]


def _covered_between(moments: Floats, spans: Sequence[tuple[float, float]]) -> Floats:
    """Between each moment and the next, the time during which at least one span was open."""
    edges, totals = [-np.inf], [0.0]
    for start, end in sorted(spans):
        if end > (start := max(start, edges[-1])):
            edges += [start, end]
            totals += [totals[-1], totals[-1] + end - start]
    return np.diff(np.interp(moments, edges[1:] or [0.0], totals[1:] or [0.0]))
