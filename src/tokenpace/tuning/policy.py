"""The policy of `tokenpace tune`. docs/tuning.md gives the reasoning.

Each candidate is screened alone with one trial. Those that may be the fastest meet in heats until one is left, or the
time is up. Quality is scored only where it decides something. The winner then meets the baseline in a final.
"""

from dataclasses import dataclass, replace
from math import inf

from tokenpace.metrics.table import METRICS
from tokenpace.policies import scoring
from tokenpace.policies.actions import Inspection, Round, TrialAction
from tokenpace.records import Run
from tokenpace.records.tuning import Final, Task
from tokenpace.tuning import final, heats
from tokenpace.tuning.costs import Costs, may_compile
from tokenpace.tuning.standings import Standings

# These are shares of the budget.
_HEATS_SHARE = 0.2  # kept back from the candidates that build on others
_LOADING_SHARE = 0.15
_COMPILING_SHARE = 0.25
_HANGING_SHARE = 0.05  # at the least
_WARM_UP_SHARE = 0.03  # beyond a trial's time

_TOO_SLOW = 2.5  # times the trial of a candidate that is known to be good
_HUNG = 3  # times what the same work took before
_SLACK_SECONDS = 2
_LESS_MEMORY = 0.9


@dataclass(frozen=True)
class Screening(Inspection):
    """A candidate's first trial. It is stopped as soon as it is surely too slow."""

    title: str
    trial_seconds: float = inf
    warm_up_seconds: float = inf
    is_paced: bool = False  # Those limits follow from a good candidate's speed, and not from the budget.
    most_weights: float = inf  # With more bytes than this, it gets no trial.


@dataclass(frozen=True)
class Move:
    """An action with its limits in time."""

    task: Task
    action: TrialAction | Inspection
    seconds: float  # after which it is given up, with no candidate to blame
    patience: float = inf  # A candidate that keeps one call waiting for longer has failed.


def next_move(run: Run) -> Move | Final | None:
    """Return a tune's next move, or the record that ends its race, or None at its end."""
    standings = Standings(run)
    costs, baseline = Costs(standings), standings.baseline
    if standings.has_no_reference:
        return None
    if baseline not in standings.screened:
        return Move("screening", _screening(standings, baseline), costs.left) if costs.left > 0 else None
    if standings.awaits_score(baseline) and costs.left > 0:
        return Move("scoring", _scoring(standings, baseline), costs.left)
    if run.race.is_on and (move := _next_of_race(standings, costs)):
        return move
    if run.race.is_on or not run.race.final or any(name in standings.bars for name in run.race.final.variants[1:]):
        return _score_the_winner(standings, costs) or _final(standings, costs)
    return _next_of_final(standings, costs) or _score_the_frugal(standings, costs)


def _next_of_race(standings: Standings, costs: Costs) -> Move | None:
    spare = costs.left - costs.after_the_race()
    if action := heats.continued(standings, costs, spare):
        return _heat(action, costs, spare)
    untried = [name for name in standings.untried() if costs.screening(name) < spare]
    if untried and standings.goes_first(untried[0]):
        return _screen(standings, costs, untried[0], spare)
    # A broken quantization is often the fastest, and must not be raced against or built on.
    for name in filter(standings.is_suspect, standings.ranked[:1]):
        if move := _score(standings, costs, name, spare + costs.scoring()):  # That time was kept for it.
            return move
    if move := _build_on(standings, costs, untried, spare, kept=_HEATS_SHARE * costs.budget):
        return move
    if action := heats.begun(standings, costs, spare):
        return _heat(action, costs, spare)
    return _build_on(standings, costs, untried, spare, kept=0)


def _build_on(standings: Standings, costs: Costs, untried: list[str], spare: float, kept: float) -> Move | None:
    """Screen the first of these that should leave `kept` seconds, once what it builds on is known to be sound."""
    for name in untried:
        unscored = list(filter(standings.is_suspect, standings.builds_on.get(name, ())))
        if len(unscored) * costs.scoring() + costs.screening(name) < spare - kept:
            return _score(standings, costs, unscored[0], spare) if unscored else _screen(standings, costs, name, spare)
    return None


def _screen(standings: Standings, costs: Costs, name: str, seconds: float) -> Move:
    # The pace is set by the fastest that could win, or for a goal of one phase, by the slower of that and the baseline.
    paces = standings.cleared[:1] + [standings.baseline] * bool(METRICS[standings.goal].phase)
    is_paced = bool(standings.cleared) and not may_compile(standings.settings(name))
    trial = _TOO_SLOW * max(costs.trials([pace]) for pace in paces or [standings.baseline]) + _SLACK_SECONDS
    if not is_paced:
        trial += (_COMPILING_SHARE if may_compile(standings.settings(name)) else _LOADING_SHARE) * costs.budget
    screening = replace(
        _screening(standings, name),
        trial_seconds=trial,
        warm_up_seconds=trial + _WARM_UP_SHARE * costs.budget,
        is_paced=is_paced,
        most_weights=standings.max_memory or inf,
    )
    loading = max(_LOADING_SHARE * costs.budget, _HUNG * costs.restart([standings.baseline]) + _SLACK_SECONDS)
    return Move("screening", screening, seconds, loading)


def _screening(standings: Standings, name: str) -> Screening:
    title = f"Candidate {len(standings.screened.keys() | standings.bars.keys()) + 1}: {name}"
    return Screening("screening", [name], standings.case, _alone(name), title)


def _alone(name: str) -> Round:
    """Screening and scoring share this round, so that the baseline is not loaded again between them."""
    return Round(0, 1, heats.SCREENING_LABEL, alone=name)


def _scoring(standings: Standings, name: str) -> Inspection:
    inspection = scoring.next_action(standings.run, [name])
    assert inspection
    return replace(inspection, round=_alone(name))


def _score(standings: Standings, costs: Costs, name: str, seconds: float) -> Move | None:
    if not standings.awaits_score(name) or seconds <= costs.scoring():
        return None
    before = costs.spent_on("scoring", standings.baseline) + costs.spent_on("screening", name)
    return Move("scoring", _scoring(standings, name), seconds, max(_HUNG * before, _LOADING_SHARE * costs.budget))


def _heat(action: TrialAction, costs: Costs, spare: float) -> Move:
    # A heat that runs a little over is worth finishing, so it may take some of the final's time.
    return Move("heat", action, spare + costs.after_the_race() / 4, _patience(action, costs))


def _patience(action: TrialAction, costs: Costs) -> float:
    """How long to wait for any one call: a few times a screening, which held a loading, a warm-up and a trial."""
    longest = max(max(costs.spent_on("screening", name), costs.trials([name])) for name in action.variants)
    together = costs.restart(action.variants)  # They load at once, so the first may wait for all.
    return max(_HUNG * (max(longest, together) + _SLACK_SECONDS), _HANGING_SHARE * costs.budget)


def _score_the_winner(standings: Standings, costs: Costs) -> Move | None:
    if not (winner := standings.challenger(standings.ranked)):
        return None
    return _score(standings, costs, winner, costs.left - costs.shortest_final([standings.baseline, winner]))


def _final(standings: Standings, costs: Costs) -> Final:
    challenger = standings.challenger(standings.cleared)
    names = [standings.baseline, challenger] if challenger else [standings.baseline]
    return Final(names, costs.final_seconds(names))


def _next_of_final(standings: Standings, costs: Costs) -> Move | None:
    action = final.next_action(standings)
    if not action or costs.left <= (0 if action.prefill_only else costs.trials(action.variants)):
        return None
    return Move("final", action, costs.left, _patience(action, costs))


def _score_the_frugal(standings: Standings, costs: Costs) -> Move | None:
    """With the time that is left, score each candidate that takes clearly less memory than all the faster ones."""
    least = inf
    for name in standings.ranked:
        memory = standings.memory(name) or inf
        is_a_choice = memory < _LESS_MEMORY * least < inf
        if is_a_choice and (move := _score(standings, costs, name, costs.left)):
            return move
        least = min(least, memory)
    return None
