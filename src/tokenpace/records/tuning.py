"""The records that only `tokenpace tune` saves."""

from dataclasses import dataclass
from typing import Literal

Task = Literal["setup", "screening", "scoring", "heat", "final"]


@dataclass(frozen=True)
class Spent:
    """Wall time that went on one move of a tune. A policy reads no clock, so these are how it keeps to its budget."""

    task: Task
    variants: list[str]
    seconds: float


@dataclass(frozen=True)
class Final:
    """The race is over, and the trials that follow are fresh. Only they give rows and speedups."""

    variants: list[str]  # the baseline, and then its challenger if it has one
    seconds: float  # for their trials, as --max-time is in a comparison
