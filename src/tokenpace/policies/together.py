"""The usual policy: all variants stay loaded, and go through the cases taking turns."""

from collections.abc import Sequence

from tokenpace.commands import COMMANDS
from tokenpace.policies.budget import MOST_TRIALS, remaining, round_count, round_is_done
from tokenpace.policies.step import Round, Step, step_for
from tokenpace.records import Case, Run

COMPARING_ROUNDS = 6
_LEAST_TRIALS_A_ROUND = 3  # with fewer, restarts would be most of the run


def next_step(run: Run) -> Step | None:
    for round, case in remaining(run, rounds(run)):
        if not (variants := run.working(case)):
            continue
        if step := _interrupted_step(run, variants, case, round):
            return step
        if not round_is_done(run, variants, case, round):
            return step_for(run, variants, case, round)
    return None


def rounds(run: Run) -> list[Round]:
    """The run's rounds.

    Identical processes differ in speed by a few percent for as long as they live. Only restarting them reveals that.
    """
    compares = COMMANDS[run.experiment.command].restarts_workers and len(run.experiment.variants) > 1
    is_long = (run.budget.num_trials or MOST_TRIALS) >= COMPARING_ROUNDS * _LEAST_TRIALS_A_ROUND
    total = round_count(run, COMPARING_ROUNDS if compares and is_long else 1)
    return [Round(number, total, number) for number in range(total)]


def _interrupted_step(run: Run, variants: Sequence[str], case: Case, round: Round) -> Step | None:
    """The rest of a step that was cut short, so that every variant ends with as many trials."""
    rows = {name: run.trials(name, case) for name in variants}
    longest = max(rows.values(), key=len)
    behind = [name for name, row in rows.items() if len(row) == len(longest) - 1]
    if behind and longest[-1].round == round.label and longest[-1].index >= 0:
        return Step(behind, case, round, longest[-1].index, is_paired=False)
    return None
