"""The final of a tune: an ordinary comparison of the baseline and the race's winner, on fresh trials."""

from copy import copy
from dataclasses import replace

from tokenpace.policies import alternating, together
from tokenpace.policies.actions import TrialAction
from tokenpace.records import Run
from tokenpace.tuning.standings import Standings

TRIALS_FOR_A_ROW = 3


def narrowed(run: Run, names: list[str]) -> Run:
    """A tune seen as a run of these candidates alone. It shares the tune's records, and is not to be added to."""
    view = copy(run)
    view.experiment = replace(run.experiment, variants=[one for one in run.experiment.variants if one.name in names])
    view.loaded = {name: run.loaded[name] for name in names if name in run.loaded}
    view.starts = {name: run.starts[name] for name in view.loaded}
    view.notices = [notice for notice in run.notices if notice.variant in (None, *names)]
    view.scores = {name: score for name, score in run.scores.items() if name in names}
    return view


def as_comparison(run: Run) -> Run:
    """A tune seen as a comparison of its finalists, with the final's budget."""
    names = run.race.final.variants if run.race.final else run.experiment.names[:1]
    view = narrowed(run, names)
    if run.race.final:
        trials = run.budget.num_trials or (TRIALS_FOR_A_ROW if len(names) == 1 else None)
        view.budget = replace(run.budget, max_time=run.race.final.seconds, num_trials=trials)
    return view


def next_action(standings: Standings) -> TrialAction | None:
    view = as_comparison(standings.run)
    names = view.experiment.names
    are_apart = len(names) > 1 and standings.must_run_alone(names)
    action = alternating.next_action(view) if are_apart else together.next_action(view)
    return action and replace(action, title=f"Final, round {action.round.number + 1}: {' against '.join(names[::-1])}")
