"""How many requests a load test's trial has, where the user has not said. A conversation counts as one."""

from collections.abc import Sequence
from math import ceil

from tokenpace.metrics import formulas
from tokenpace.metrics.failures import failed_requests
from tokenpace.metrics.slo import Slo, judge
from tokenpace.metrics.steady import is_overloaded, steady_state
from tokenpace.plan.options import LoadPlan
from tokenpace.policies.search import Search
from tokenpace.records import Case, Run, Trial

_LEAST_REQUESTS = 8
# Requests or conversations per user. The first is ramp-up and the last is drain; varied lengths prolong both.
_WAVES, _VARIED_WAVES, _CONVERSATIONS = 4, 8, 2
_OPEN_LOOP_SECONDS = 10
_USUAL_LENGTH, _LEAST_LENGTH = 6, 3  # an open-loop trial's duration, in multiples of one request's
_ARRIVALS_THAT_SHOW_OVERLOAD = 60


def usual_count(plan: LoadPlan, run: Run, case: Case) -> int:
    """Return the number of requests in a case's first trial with synthetic prompts."""
    turns = plan.turns if isinstance(plan.turns, int) else 1
    least = ceil(_LEAST_REQUESTS / turns)
    if not case.rate:
        is_varied = case.min_prompt_tokens or case.min_generation_tokens
        if len(run.experiment.variants) > 1 and not (plan.slo or plan.num_trials or is_varied):
            # The shorter the bursts in which servers alternate, the less a change in the machine can favour one.
            least = 1
            if case.concurrency == 1:
                return 1
        waves = _CONVERSATIONS if turns > 2 else _VARIED_WAVES if is_varied else _WAVES
        return max(least, waves * (case.concurrency or 1))
    one = turns * (lone_request_seconds(run, case) + plan.think_time) - plan.think_time
    wanted = max(_USUAL_LENGTH * one, _ARRIVALS_THAT_SHOW_OVERLOAD / case.rate if plan.slo else 0)
    seconds = max(_OPEN_LOOP_SECONDS, min(wanted, plan.max_time), _LEAST_LENGTH * one)
    return max(_LEAST_REQUESTS, round(case.rate * seconds))


def lone_request_seconds(run: Run, case: Case) -> float:
    """Return how long the slowest variant took over a request of its warm-up, or 0 if there was none."""
    return max(run.warm_up_seconds.get((name, case), 0) for name in run.experiment.names)


def next_count(plan: LoadPlan, run: Run, variants: Sequence[str], case: Case, first: int) -> int:
    """Return the next trial's request count: the last trial's, doubled if that reached no steady state."""
    rows = [trials for name in variants if (trials := run.trials(name, case))]
    if not rows:
        return first
    if plan.find:
        return _confirming_count(plan, run, variants[0], case, first)
    last = max(_count(trials[-1]) for trials in rows)
    may_grow = not plan.num_trials and 2 * max(trials[-1].cost_s for trials in rows) <= plan.max_time
    has_settled = all(steady_state(trials, plan.think_time) and not is_overloaded(trials) for trials in rows)
    has_failures = bool(failed_requests(trials[-1] for trials in rows))
    return 2 * last if may_grow and not (has_settled or has_failures) else last


def _confirming_count(plan: LoadPlan, run: Run, variant: str, case: Case, first: int) -> int:
    """Return the request count with which one more trial could decide the SLO at this load, if time allows.

    It is one long trial, since each short one would start with an empty queue.
    """
    latest, slo, found = run.trials(variant, case)[-1], Slo.of(run.experiment), judge(run, variant, case)
    assert slo and found
    last, search = _count(latest), Search(run, variant, case)
    lacking = ceil((slo.requests_needed() - found.requests) * last / len(latest.traces)) + slo.opening(case)
    affordable = int(last * (search.max_seconds - search.seconds) / max(latest.cost_s, 1e-3))
    return max(first, min(affordable, lacking if found.is_met else 2 * last))


def _count(trial: Trial) -> int:
    return len(formulas.arrivals(trial))
