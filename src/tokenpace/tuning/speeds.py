"""How fast the candidates of a race are, from heats that ran at different times.

A heat's members meet the same machine, and so are compared closely. Candidates that never met are compared through
those that they both met, or failing that by their bare speeds, which are only as good as the machine is steady. One
weighted least-squares fit does all three: a log speed is the candidate's own, plus the machine's level in that heat.
A race that was resumed may have met a very different machine, so each sitting after the first has a level too.

These estimates choose the winner, and so flatter it. They are never reported as its speed.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import hypot, sqrt
from typing import Literal, NamedTuple, get_args

import numpy as np

from tokenpace.metrics.formulas import Floats
from tokenpace.metrics.values import log_speeds
from tokenpace.records import Trial

Kind = Literal["alone", "whole", "sliced"]

# The standard deviation of a trial's log speed, as it is assumed until the race's own trials tell. These are those of
# a busy shared machine, since assuming too little would drop a good candidate for one slow spell.
_DEVIATIONS: dict[Kind, float] = {"alone": 0.2, "whole": 0.1, "sliced": 0.02}
_BETWEEN_PROCESSES, _BETWEEN_SITTINGS = 0.017, 0.5
_WEIGHT_OF_ASSUMPTION = 4  # in degrees of freedom
_OUTLIER = 2  # standard deviations, past which a value counts for less (Huber's weights)
_REFITS = 6


class Observation(NamedTuple):
    candidate: str | None  # None for the assumption that the machine was at its usual level in a heat or a sitting
    heat: int | None  # None if the candidate ran alone
    log_speed: float
    kind: Kind
    deviation: float
    sitting: int = 0  # how often the race had been resumed


@dataclass(frozen=True)
class RaceSpeeds:
    places: dict[str, int]  # each candidate's index in the arrays
    logs: Floats
    covariance: Floats

    def of(self, name: str) -> float:
        """A candidate's log speed."""
        return float(self.logs[self.places[name]])

    def lead(self, name: str, other: str) -> tuple[float, float]:
        """How much faster one candidate is than another, on the log scale, and the standard error of that."""
        a, b = self.places[name], self.places[other]
        variance = self.covariance[a, a] + self.covariance[b, b] - 2 * self.covariance[a, b]
        return self.of(name) - self.of(other), sqrt(max(variance, 0.0))


def race_speeds(trials: Sequence[Trial], metric: str, resumed_at: Sequence[int] = ()) -> RaceSpeeds:
    """Estimate the speed of each candidate that has a value of this metric.

    `resumed_at` holds how many of the trials there were each time that the race was resumed.
    """
    sittings = range(1, len(resumed_at) + 1)
    observations = list(_observations(trials, metric, resumed_at))
    observations += [Observation(None, None, 0.0, "alone", _BETWEEN_SITTINGS, sitting) for sitting in sittings]
    names = list(dict.fromkeys(one.candidate for one in observations if one.candidate is not None))
    heats = list(dict.fromkeys(one.heat for one in observations if one.heat is not None))
    places = {name: place for place, name in enumerate(names)}
    if not names:
        return RaceSpeeds(places, np.zeros(0), np.zeros((0, 0)))
    rows = [
        [one.candidate == name for name in names]
        + [one.heat == heat for heat in heats]
        + [one.sitting == sitting for sitting in sittings]
        for one in observations
    ]
    return RaceSpeeds(places, *_fit(np.array(rows, dtype=float), observations))


def _observations(trials: Sequence[Trial], metric: str, resumed_at: Sequence[int]) -> Iterator[Observation]:
    """One value for each candidate in each heat, since a process keeps its own speed for as long as it lives."""
    heats: dict[tuple[int, str | None], dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    sittings = {}
    for number, trial in enumerate(trials):
        key = (trial.round, trial.variant if trial.alone else None)
        heats[key][trial.variant].append(trial)
        sittings[key] = bisect_right(resumed_at, number)
    for (heat, alone), members in heats.items():
        sitting = sittings[heat, alone]
        speeds = {name: found for name, own in members.items() if (found := log_speeds(metric, own))}
        shared = sorted(set.intersection(*map(set, speeds.values()))) if speeds else []
        if not shared:
            continue
        table = np.array([[own[key] for key in shared] for own in speeds.values()])
        if alone is not None:
            yield Observation(alone, None, float(np.median(table)), "alone", _DEVIATIONS["alone"], sitting)
            continue
        kind: Kind = "sliced" if next(iter(members.values()))[0].turns else "whole"
        deviation = hypot(_BETWEEN_PROCESSES, _DEVIATIONS[kind] / sqrt(len(shared)))
        levels = np.median(table, axis=0)
        for name, value in zip(speeds, np.median(table - levels, axis=1) + levels.mean(), strict=True):
            yield Observation(name, heat, float(value), kind, deviation, sitting)
        yield Observation(None, heat, 0.0, "alone", _DEVIATIONS["alone"])


def _fit(design: Floats, observations: Sequence[Observation]) -> tuple[Floats, Floats]:
    """The coefficients and their covariance. Each kind's scatter is learned from its residuals, between refits."""
    values = np.array([one.log_speed for one in observations])
    assumed = np.array([one.deviation for one in observations])
    kinds = [np.array([one.kind == kind for one in observations]) for kind in get_args(Kind)]
    scales, trust = np.ones(len(values)), np.ones(len(values))
    for _ in range(_REFITS):
        weights = trust / (assumed * scales) ** 2
        covariance = np.linalg.inv(design.T @ (design * weights[:, None]))
        coefficients = covariance @ (design.T @ (weights * values))
        residuals = (values - design @ coefficients) / assumed
        freedom = 1 - weights * np.sum(design @ covariance * design, axis=1)
        trust = _OUTLIER / np.maximum(np.abs(residuals) / scales, _OUTLIER)
        for own in kinds:
            squares = np.sum((trust * residuals**2)[own])
            scales[own] = sqrt((_WEIGHT_OF_ASSUMPTION + squares) / (_WEIGHT_OF_ASSUMPTION + freedom[own].sum()))
    return coefficients, covariance
