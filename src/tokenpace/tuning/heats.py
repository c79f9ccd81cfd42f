"""The heats of a tune: the leader and its likeliest rivals are loaded together, and take turns."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from tokenpace.policies import slicing
from tokenpace.policies.actions import Round, TrialAction, balanced
from tokenpace.records import Run, SlicePlan
from tokenpace.tuning.costs import Costs
from tokenpace.tuning.standings import Standings

SCREENING_LABEL = 10_000  # The heats' labels follow it. Those of a final's rounds are far below.
_MOST_MEMBERS = 5
_MOST_MEMORY = 0.5  # of the device's, for a heat of more than two
_MOST_TRIALS = 8
_SLICE_SECONDS = 0.05  # longer than in a comparison, so that what a hand-over costs each engine matters less


def continued(standings: Standings, costs: Costs, seconds: float) -> TrialAction | None:
    """The next action of the latest heat, if it has more that fit in so many seconds."""
    trials = standings.run.race.trials
    label = trials[-1].round
    own = [trial for trial in trials if trial.round == label]
    members = sorted({trial.variant for trial in own})
    is_whole_heat = own[0].alone or len(members) > 1
    if label == SCREENING_LABEL or not is_whole_heat or not set(members) <= set(standings.ranked):
        return None
    done = 1 + max(trial.index for trial in own)
    if done >= _length(standings, costs, members) or costs.trials(members) > seconds:
        return None
    return _action(standings, costs, members, label, done)


def begun(standings: Standings, costs: Costs, seconds: float) -> TrialAction | None:
    """The first action of a new heat, if the leader has rivals and a heat fits in so many seconds."""
    if not (rivals := standings.rivals()):
        return None
    leader, label = standings.ranked[0], 1 + max(trial.round for trial in standings.run.race.trials)
    if standings.must_run_alone([leader, rivals[0]]):
        choices = [[min(rivals[0], leader, key=lambda name: _heats_run(standings.run, name))]]
    else:
        choices = [[leader, *rivals[:count]] for count in range(min(len(rivals), _MOST_MEMBERS - 1), 0, -1)]
    for members in choices:
        fits = len(members) <= 2 or standings.fit_together(members, _MOST_MEMORY)
        if fits and costs.restart(members) + _length(standings, costs, members) * costs.trials(members) <= seconds:
            return _action(standings, costs, sorted(members), label, 0)
    return None


def _heats_run(run: Run, name: str) -> int:
    return len({trial.round for trial in run.race.trials if trial.variant == name})


def _length(standings: Standings, costs: Costs, members: Sequence[str]) -> int:
    """How many trials each member gets: enough to be worth the restart. Whole ones come in pairs, to balance them."""
    count = min(_MOST_TRIALS, max(1, ceil(costs.restart(members) / costs.trials(members))))
    return count if len(members) == 1 or _turns(standings, members) else count + count % 2


def _turns(standings: Standings, members: Sequence[str]) -> SlicePlan | None:
    run = standings.run
    if not slicing.may_slice(run, members):
        return None
    # Compiled code cannot pause between layers, and engines differ in where they can. The others alone would pay.
    engines = {run.loaded[name].settings.get("engine") for name in members}
    are_alike = len(engines) == 1 and not any(one.variant in members for one in run.compilations)
    return slicing.long_slices(run, [standings.screened[name] for name in members], _SLICE_SECONDS, are_alike)


def _action(standings: Standings, costs: Costs, members: list[str], label: int, index: int) -> TrialAction:
    number = label - SCREENING_LABEL
    order = balanced(members, f"{standings.run.experiment.options['seed']}/{label}", index)
    round = Round(number, 1, label, alone=members[0] if len(members) == 1 else None)
    action = TrialAction(order, standings.case, round, index, turns=_turns(standings, members))
    racing = max(len(members), len(standings.rivals()) + 1)
    title = f"Heat {number}, with {racing} still in the race: {', '.join(members)}"
    return replace(action, brief_warm_up=all(map(costs.warms_up_briefly, members)), title=title)
