"""How many rounds a run has, and when a case has had enough trials in one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

from tokenpace.plan.options import Plan
from tokenpace.records import Case, Run

IsPrecise = Callable[[Case, Sequence[str]], bool]

# A few trials can agree by luck, and stopping on that luck would make intervals too narrow.
LEAST_TRIALS = 6
LEAST_PAIRS = 10
MOST_TRIALS = 1000
COMPARING_ROUNDS = 6
ALTERNATING_ROUNDS = 4
_LEAST_A_ROUND = 3  # with fewer trials than this, restarts would be most of the run


@dataclass(frozen=True)
class Round:
    """One life of the workers: the `number`th of `total`, saved in trials as `label`."""

    number: int
    total: int
    label: int
    alone: bool = False


@dataclass(frozen=True)
class Rounds:
    plan: Plan
    run: Run
    is_precise: IsPrecise

    def _count(self, default: int) -> int:
        return min(self.plan.rounds or default, self.plan.num_trials or MOST_TRIALS)

    def together(self) -> list[Round]:
        """Identical processes differ in speed by a few percent, which only restarting them reveals."""
        is_long = (self.plan.num_trials or MOST_TRIALS) >= COMPARING_ROUNDS * _LEAST_A_ROUND
        compares = self.plan.command == "run" and len(self.run.header.variants) > 1
        total = self._count(COMPARING_ROUNDS if compares and is_long else 1)
        return [Round(number, total, number) for number in range(total)]

    def alternating(self) -> list[Round]:
        total, first_label = self._count(ALTERNATING_ROUNDS), len(self.together())
        return [Round(number, total, first_label + number, alone=True) for number in range(total)]

    def has_enough(self, case: Case, names: Sequence[str], round: Round, count: int) -> bool:
        """`count` is how many trials each of these variants has had in this round."""
        plan, rows = self.plan, [self.run.trials(name, case) for name in names]
        if plan.num_trials:
            return min(map(len, rows)) >= ceil(plan.num_trials * (round.number + 1) / round.total)
        costs = [(trial.round, trial.usage.wall + plan.delay) for row in rows for trial in row]
        spent = sum(cost for label, cost in costs if label == round.label)
        share = plan.max_time / round.total / (len(self.run.header.variants) if round.alone else 1)
        if not round.alone and sum(cost for _, cost in costs) >= plan.max_time:
            return True  # even in an early round, if trials are long
        if (spent >= share and (round.alone or count % 2 == 0)) or count >= MOST_TRIALS / round.total:
            return True
        if len(names) > 1:
            return count >= LEAST_PAIRS and count % 2 == 0 and self.is_precise(case, names)
        return count >= LEAST_TRIALS and self.is_precise(case, names)

    def was_done_together(self, case: Case, names: Sequence[str]) -> bool:
        rows, (first, *later) = [self.run.trials(name, case) for name in names], self.together()
        if not rows or later or any(trial.alone for row in rows for trial in row):
            return False
        return self.has_enough(case, names, first, min(map(len, rows)))
