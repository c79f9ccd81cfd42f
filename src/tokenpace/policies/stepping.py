"""When and how the variants of a comparison take turns within a trial.

A shared machine's speed wanders over seconds and much less from one token to the next, so the finer the turns, the
sharper the ratio. Some whole trials are still needed: rows take their figures from those, and they check the steps.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import ceil, inf
from statistics import median

from tokenpace.metrics.comparable import mixes_phases
from tokenpace.metrics.formulas import completed, decode_seconds, prefill_seconds, total_s
from tokenpace.policies import budget
from tokenpace.policies.step import Round, Step, step_for
from tokenpace.records import Case, Loaded, ModelShape, Run, Trace, Trial, TurnPlan
from tokenpace.stats.speedups import ROUNDS_THAT_TELL
from tokenpace.stats.within_run import steps_disagree

LEAST_WHOLE_TRIALS = 3  # for a row's interval
_STEPPED_FOR_EACH_WHOLE = 3
_MOST_EXTRA_PREFILLS = 2
_LEAST_TURNS = 4  # a trial of fewer is a short turn already
# Seconds a turn. Each hand-over costs the CPU's caches, and a GPU the work that it had queued.
_TURN, _LONG_TURN, _UNPROVEN_TURN = 0.007, 0.1, 0.25
_FAR_APART = 1.3
_MOST_UNEQUAL_TURNS = 1.5


def may_step(run: Run, variants: Sequence[str]) -> bool:
    """Whether --interleave and these variants' engines allow steps."""
    allowed = {"auto": ["fair"], "steps": ["fair", "possible"]}.get(run.experiment.options.get("interleave", ""), [])
    return len(variants) > 1 and all(name in run.loaded and run.loaded[name].pausing in allowed for name in variants)


def turn_plan(run: Run, variants: Sequence[str], case: Case, round: Round) -> TurnPlan | None:
    """Size the turns by the quickest variant's first whole trial, or return None if whole trials are to be used."""
    if not may_step(run, variants) or case.rate or not all(run.trials(name, case) for name in variants):
        return None
    trials = [run.trials(name, case)[0] for name in variants]
    if not all(map(completed, trials)):
        return None
    seconds = max(_turn_seconds(run.loaded[name], run) for name in variants)
    # With few rounds, the differences between processes outweigh what steps would gain.
    has_many_turns = min(total_s(trial) or 0 for trial in trials) >= _LEAST_TURNS * seconds
    is_worth_it = has_many_turns and round.total >= ROUNDS_THAT_TELL
    if not (is_worth_it or run.experiment.options["interleave"] == "steps"):
        return None
    if any(steps_disagree(run, variants[0], other, case) for other in variants[1:]):
        return None
    if _are_far_apart(run, variants, case):
        seconds = max(seconds, _LONG_TURN)
    return long_turns(run, trials, seconds, *_are_split_alike(run, variants, case))


def long_turns(
    run: Run, trials: Sequence[Trial], least_seconds: float, splits_prefill: bool, splits_steps: bool = False
) -> TurnPlan:
    """Plan turns of at least this length, from one whole trial of each variant.

    `splits_prefill` and `splits_steps` say whether a turn may end between the layers of such a pass.
    """
    variants = [trial.variant for trial in trials]
    seconds = max(least_seconds, *(_turn_seconds(run.loaded[name], run) for name in variants))
    requests = [completed(trial) for trial in trials]
    prefill = min(median(one.ticks[0] - one.start for one in traces) for traces in requests)
    step = min(max(map(_step_seconds, traces)) for traces in requests) or seconds
    # With no more turns a pass than any model has layers, every variant has as many, and they can be paired.
    shapes = (run.loaded[name].shape for name in variants)
    layers = min((len(shape.windows) for shape in shapes if isinstance(shape, ModelShape)), default=inf)
    most_in_prefill, most_in_a_step = (layers if splits else 1 for splits in (splits_prefill, splits_steps))
    return TurnPlan(
        seconds,
        prefill_turns=max(1, int(min(most_in_prefill, 2 * prefill / seconds))),  # half as long, as prefill is short
        decode_turns=max(1, int(min(most_in_a_step, step / seconds))),
        decode_steps=ceil(seconds / step),
        variants=len(variants),
    )


def _are_far_apart(run: Run, variants: Sequence[str], case: Case) -> bool:
    """Whether every variant's speed is far from every other's, by their latest trials.

    Fine turns are then not needed, and the time that hand-overs add to both sides would shrink a large ratio.
    """

    def latest_seconds(name: str) -> float:
        full = [trial for trial in run.all_trials([name], case) if not trial.prefill_only]
        return total_s(full[-1]) or inf

    return all(slower > _FAR_APART * quicker for quicker, slower in pairwise(sorted(map(latest_seconds, variants))))


def _are_split_alike(run: Run, variants: Sequence[str], case: Case) -> tuple[bool, bool]:
    """Whether the first stepped trial paused every variant about as often in prefill, and in a step of decoding.

    Compiled code cannot pause between layers, nor can MLX as it decodes. The other side alone would pay for hand-overs.
    """
    in_prefill: list[float] = []
    in_a_step: list[float] = []
    for trial in (trial for name in variants for trial in run.stepped_trials(name, case)[:1]):
        if completed(trial) and trial.turns and not any(turn.by_timer for turn in trial.turns):
            ticks, ends = completed(trial)[0].ticks, [turn.end for turn in trial.turns]
            in_prefill.append(max(1, sum(end < ticks[0] for end in ends)))
            in_a_step.append(max(1, sum(ticks[0] < end < ticks[-1] for end in ends) / max(1, len(ticks) - 1)))

    def are_alike(counts: Sequence[float]) -> bool:
        return max(counts, default=0) <= _MOST_UNEQUAL_TURNS * min(counts, default=0)

    return are_alike(in_prefill), are_alike(in_a_step)


def _step_seconds(trace: Trace) -> float:
    return (trace.ticks[-1] - trace.ticks[0]) / max(1, len(trace.ticks) - 1)


def _turn_seconds(loaded: Loaded, run: Run) -> float:
    if loaded.pausing != "fair":
        return _UNPROVEN_TURN
    is_cached = isinstance(loaded.shape, ModelShape) and loaded.shape.is_cached("cpu", run.environment)
    return _LONG_TURN if is_cached else _TURN


def next_step(run: Run, variants: Sequence[str], case: Case, round: Round, turns: TurnPlan) -> Step | None:
    """The next trial of a case in this round, or None if the round has had its share."""
    # Count by the variant with the fewest, since an interruption can fall between the saving of two trials.
    stepped = min((run.stepped_trials(name, case) for name in variants), key=len)
    full = [trial for trial in stepped if not trial.prefill_only]
    whole, prefills = min(len(run.trials(name, case)) for name in variants), len(stepped) - len(full)
    whole_step = step_for(run, variants, case, round)
    full_step = replace(step_for(run, variants, case, round, done=len(full)), turns=turns)
    if run.budget.num_trials:
        due = budget.trials_due(run, round)
        if len(full) < due:
            return full_step
        return whole_step if whole < due else None
    seconds_left = run.budget.max_time - budget.seconds_spent(run, variants, case) - _restart_seconds(run)
    if seconds_left <= 0:
        return None
    # A round opens with a stepped trial, so that its whole one meets workers that have done the full work before.
    if not any(trial.round == round.label for trial in stepped):
        would_overrun = len(full) >= ROUNDS_THAT_TELL and seconds_left < full[-1].cost_s * len(variants)
        return None if would_overrun else full_step
    if prefills < len(full) * _extra_prefills(run, variants, case):
        return replace(step_for(run, variants, case, round, done=prefills), turns=turns, prefill_only=True)
    if whole < min(len(full), LEAST_WHOLE_TRIALS) or whole < len(full) / _STEPPED_FOR_EACH_WHOLE:
        return whole_step
    has_had_its_share = budget.seconds_spent(run, variants, case, round) >= run.budget.max_time / round.total
    return None if has_had_its_share or len(stepped) >= budget.MOST_TRIALS else full_step


def _extra_prefills(run: Run, variants: Sequence[str], case: Case) -> int:
    """How many trials of prefill alone go with each full one.

    Where prefill is a small part of a trial, it would be the last speedup to be settled, though it is the cheapest.
    """
    if not case.batch_size or any(mixes_phases(run.trials(name, case)) for name in variants):
        return 0  # Under load or in a continuous batch, a request's prefill waits for the others' decoding.
    if any(run.loaded[name].settings.get("kv_cache") == "static" for name in variants):
        return 0  # Such a cache is sized for the answer, so a shorter one would make prefill another job.
    traces = completed(run.trials(variants[0], case)[0])
    return min(_MOST_EXTRA_PREFILLS, int(decode_seconds(traces) / 2 / (prefill_seconds(traces) or inf)))


def _restart_seconds(run: Run) -> float:
    """One case's share of the time spent on restarts. Steps make for many, so they count towards --max-time."""
    restarts = max(sum(start.seconds or 0 for start in starts[1:]) for starts in run.starts.values())
    return restarts / len(run.experiment.cases)
