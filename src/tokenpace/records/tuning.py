"""The records that only `tokenpace tune` saves, and the race that they add up to."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from tokenpace.records.constraints import Range
from tokenpace.records.trial import Trial

Task = Literal["setup", "screening", "scoring", "heat", "final"]
_Seconds = Annotated[float, Range(0, 1e9)]


@dataclass(frozen=True)
class Spent:
    """Wall time that went on one move of a tune. A policy reads no clock, so these are how it keeps to its budget."""

    task: Task
    variants: list[str]
    seconds: _Seconds


@dataclass(frozen=True)
class Final:
    """The race is over, and the trials that follow are fresh. Only they give rows and speedups."""

    variants: list[str]  # the baseline, and then its challenger if it has one
    seconds: _Seconds  # for their trials, as --max-time is in a comparison


@dataclass
class Race:
    """How a tune has gone so far. In any other run it stays empty."""

    # Trials choose the winner until a final begins. They would flatter it, so no row is made of them.
    is_on: bool
    trials: list[Trial] = field(default_factory=list)
    resumed_at: list[int] = field(default_factory=list)  # how many trials it had each time
    final: Final | None = None
    superseded_trials: list[Trial] = field(default_factory=list)  # those of its earlier finals
    spent: list[Spent] = field(default_factory=list)

    def spend(self, spent: Spent) -> None:
        self.spent.append(spent)
        if spent.task == "setup" and self.trials:
            self.resumed_at.append(len(self.trials))
