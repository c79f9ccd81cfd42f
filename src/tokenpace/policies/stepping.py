"""When and how the variants of a comparison take turns within a trial.

A shared machine's speed wanders over seconds and much less from one token to the next, so the finer the turns, the
sharper the ratio. Some whole trials are still needed: rows take their figures from those, and they check the steps.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from statistics import median

from tokenpace.metrics.formulas import completed, total_s
from tokenpace.policies import budget
from tokenpace.policies.step import Round, Step, step_for
from tokenpace.records import Case, Loaded, ModelShape, Run, TurnPlan
from tokenpace.stats.paired import steps_disagree

LEAST_WHOLE_TRIALS = 3  # for a row's interval
_STEPPED_FOR_EACH_WHOLE = 4
_LEAST_ROUNDS = 4  # with fewer, the differences between processes outweigh what steps would gain
_LEAST_TURNS = 3  # a trial of fewer is a short turn already
# Seconds a turn. Each hand-over costs the CPU's caches, and a GPU the work that it had queued.
_TURN, _CACHED_MODELS_TURN, _UNPROVEN_TURN = 0.02, 0.1, 0.25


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
    is_worth_it = (
        round.total >= _LEAST_ROUNDS and min(total_s(trial) or 0 for trial in trials) >= _LEAST_TURNS * seconds
    )
    if not (is_worth_it or run.experiment.options["interleave"] == "steps"):
        return None
    if any(steps_disagree(run, variants[0], other, case) for other in variants[1:]):
        return None
    requests = [completed(trial) for trial in trials]
    prefill = min(median(one.ticks[0] - one.start for one in traces) for traces in requests)
    step = min(
        max((one.ticks[-1] - one.ticks[0]) / max(1, len(one.ticks) - 1) for one in traces) for traces in requests
    )
    return TurnPlan(seconds, max(1, int(prefill / seconds)), ceil(seconds / (step or seconds)), len(variants))


def _turn_seconds(loaded: Loaded, run: Run) -> float:
    if loaded.pausing != "fair":
        return _UNPROVEN_TURN
    is_cached = isinstance(loaded.shape, ModelShape) and loaded.shape.is_cached("cpu", run.environment)
    return _CACHED_MODELS_TURN if is_cached else _TURN


def next_step(run: Run, variants: Sequence[str], case: Case, round: Round, turns: TurnPlan) -> Step | None:
    """The next trial of a case in this round, stepped or whole, or None if the round has had its share."""
    whole_step = step_for(run, variants, case, round, stepped=False)
    stepped_step = replace(step_for(run, variants, case, round, stepped=True), turns=turns)
    whole = min(len(run.trials(name, case)) for name in variants)
    stepped = min(len(run.stepped_trials(name, case)) for name in variants)
    if run.budget.num_trials:
        return stepped_step if stepped < budget.trials_due(run, round) else whole_step if whole < stepped else None
    if budget.seconds_spent(run, variants, case) >= run.budget.max_time:
        return None
    # A round opens with a stepped trial, so that its whole one meets workers that have done the full work before.
    if not any(trial.round == round.label for trial in run.stepped_trials(variants[0], case)):
        return stepped_step
    if whole < min(stepped, LEAST_WHOLE_TRIALS) or whole < stepped / _STEPPED_FOR_EACH_WHOLE:
        return whole_step
    has_had_its_share = budget.seconds_spent(run, variants, case, round) >= run.budget.max_time / round.total
    return None if has_had_its_share or stepped >= budget.MOST_TRIALS else stepped_step
