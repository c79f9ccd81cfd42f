"""The part of the summary's JSON that only a tune has. It is public: fields may be added, and never changed."""

from typing import Literal, TypedDict

from tokenpace.records import Settings
from tokenpace.stats.intervals import Figure
from tokenpace.stats.speedups import Verdict

STOPPED_FIRST = "the search stopped first"  # the reason for a candidate that was untried, with time left
# Why a candidate cannot win, however fast it is.
Bar = Literal["failed", "timeout", "too_slow", "memory", "quality", "unscored", "incomparable"]
Outcome = Literal["best", "slower", "close", "untried", "unfinished"] | Bar


class Candidate(TypedDict):
    name: str
    settings: Settings  # as they were asked for
    outcome: Outcome
    reason: str | None  # why it lost
    held_back_by: str | None  # the one for whose sake it was not tried
    speedup: Figure | None  # over the baseline; only a fresh one has an interval
    fresh: bool  # Its speedup is from the final, and not from the race.
    peak_memory_bytes: float | None
    memory_kind: str | None
    kl: Figure | None
    race_trials: int


class LeftOut(TypedDict):
    name: str
    reason: str


class Tuning(TypedDict):
    goal: str
    max_kl: float | None
    max_memory_bytes: int | None
    budget_s: float
    spent_s: float
    scoring_s: float  # of that
    baseline: str
    finalist: str | None  # the race's winner, which was measured afresh against the baseline
    best: str | None
    settings: Settings | None  # the best's, as they were in effect
    speedup: Figure | None  # the best's over the baseline, from fresh trials
    verdict: Verdict | None  # on the finalist
    recipe: str | None
    recipe_language: Literal["python", "shell"] | None
    recipe_notes: list[str]
    candidates: list[Candidate]
    left_out: list[LeftOut]
