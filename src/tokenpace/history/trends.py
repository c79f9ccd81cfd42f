"""The trends of all the series of one history, which share its chance of a false alarm and learn from each other."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenpace.history.changes import Series, Standard, Step, Trend
from tokenpace.history.regression import EVEN_ODDS
from tokenpace.stats.intervals import ALPHA

_ALIKE = 0.95  # Series whose noise correlates this well are one test, as decode speed and TPOT often are.


@dataclass(frozen=True)
class Measured:
    """A series, and for each of its values the number of the run that it comes from."""

    runs: Sequence[int]
    series: Series


def trends(measured: Sequence[Measured], margin: float) -> list[tuple[Trend, Standard]]:
    """Each series' trend, and what it was judged by. If all are flat, any shows a change at most once in 20."""
    if not measured:
        return []
    groups = _groups(measured)
    # A series that stays within the margin, as memory often does, can raise no alarm and so takes no share.
    tests = {group for group, one in zip(groups, measured, strict=True) if np.ptp(one.series.values) > margin}
    alone = Standard(ALPHA / max(1, len(tests)), margin, EVEN_ODDS)
    odds = {group: measured[group].series.odds(alone) for group in tests}
    # They ran on one machine, so if the others do not wander, this one probably does not either.
    priors = [np.mean([EVEN_ODDS, *(odds[other] for other in tests - {group})], axis=0) for group in groups]
    standards = [replace(alone, prior=prior) for prior in priors]
    found = [one.series.trend(standard) for one, standard in zip(measured, standards, strict=True)]
    # One cause moves many figures. Looking again where one stepped adds no false alarm to a history that had none.
    if stepped := _sliced_runs(measured, found):
        standards = [replace(old, hints=_places(one, stepped)) for one, old in zip(measured, standards, strict=True)]
        found = [one.series.trend(standard) for one, standard in zip(measured, standards, strict=True)]
    return list(zip(found, standards, strict=True))


def _groups(measured: Sequence[Measured]) -> list[int]:
    """For each series, the first one that has the same runs and much the same noise."""
    leaders: dict[tuple[int, ...], dict[int, NDArray[np.floating[Any]]]] = {}
    groups = []
    for number, one in enumerate(measured):
        # Ranks, since one large step would make any two series look alike.
        ranks = np.diff(one.series.values).argsort().argsort() - (len(one.runs) - 2) / 2
        peers = leaders.setdefault(tuple(one.runs), {})
        leader = next((other for other, theirs in peers.items() if ranks @ theirs > _ALIKE * (ranks @ ranks)), number)
        peers.setdefault(leader, ranks)
        groups.append(leader)
    return groups


def _sliced_runs(measured: Sequence[Measured], found: Sequence[Trend]) -> list[int]:
    """The runs at which something stepped, the surest first. A step that could be at one of them adds no other."""
    steps = [(one.runs, step) for one, trend in zip(measured, found, strict=True) for step in trend.steps]
    stepped: list[int] = []
    for runs, step in sorted(steps, key=lambda pair: _vagueness(*pair)):
        if not any(runs[step.earliest - 1] < run <= runs[step.latest] for run in stepped):
            stepped.append(runs[step.place])
    return stepped


def _vagueness(runs: Sequence[int], step: Step) -> tuple[int, float]:
    return runs[step.latest] - runs[step.earliest - 1], (step.size.half_width or 0) / abs(step.size.centre)


def _places(one: Measured, runs: Sequence[int]) -> list[int]:
    """Where these runs come in a series, which may lack some of them."""
    return list(dict.fromkeys(bisect_left(one.runs, run) for run in runs))
