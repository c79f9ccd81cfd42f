"""The policy of --find: double the load until the SLO is missed, narrow the gap, and confirm the answer."""

from dataclasses import dataclass, replace
from math import sqrt
from typing import Literal

from tokenpace.metrics.failures import failed_requests
from tokenpace.metrics.formulas import arrivals
from tokenpace.metrics.saturation import client_count, idle_cores
from tokenpace.metrics.slo import CLIENT, Judgement, Slo, judge
from tokenpace.policies.actions import Round, TrialAction, trial_action
from tokenpace.policies.budget import seconds_spent
from tokenpace.records import Case, Run

MAX_LEVELS = {"concurrency": 1024, "rate": 256, "speed": 64}
MAX_SEARCH_SECONDS = 1800
_CLOSE_ENOUGH = 1.05
_LOWEST = 1 / 64  # of a rate or speed, against the first that was tried
_TRIALS_FOR_A_DOUBTFUL_MISS = 3
_NEARLY_A_CORE = 0.25  # A core counts as free if no more than this share of it was used.

# Why a search ended with no narrow bracket, or without confirming it.
Shortfall = Literal["max_level", "max_search_time", "lowest_level", "outage", "lost_client"]


@dataclass(frozen=True)
class Search:
    """One variant's search at one size of request. Each level that it has tried is a probe."""

    run: Run
    variant: str
    first: Case  # the first probe

    def probes(self) -> dict[float, Judgement]:
        """The probes that have ended, by level."""
        run, name = self.run, self.variant
        ended = (case for case in self._cases() if run.trials(name, case) or run.failure(name, case))
        answered = (case for case in ended if not self._met_an_outage(case))
        return {case.level: found for case in answered if (found := judge(run, name, case))}

    def _met_an_outage(self, case: Case) -> bool:
        """Whether the server turned every request of a probe's last trial away, as when it is down or out of quota.

        That says nothing of the level, and the probes after it would only fail too.
        """
        trials = self.run.trials(self.variant, case)
        turned_away = sum(count for cause, count in failed_requests(trials[-1:]).items() if cause != "timeout")
        return bool(trials) and turned_away == len(trials[-1].traces)

    @property
    def has_met_an_outage(self) -> bool:
        return any(map(self._met_an_outage, self._cases()))

    @property
    def was_cut_short(self) -> bool:
        """Whether it stopped at a probe that says nothing of its level."""
        return self.has_met_an_outage or any(self.run.has_lost_a_client(self.variant, case) for case in self._cases())

    def _cases(self) -> list[Case]:
        return [case for case in self.run.experiment.cases if case == self.first.at_level(case.level)]

    @property
    def max_level(self) -> float:
        return self.run.budget.max_level or max(MAX_LEVELS[self.first.level_kind], self.first.level)

    @property
    def max_seconds(self) -> float:
        return self.run.budget.max_search_time or MAX_SEARCH_SECONDS

    @property
    def seconds(self) -> float:
        """The time that its trials have taken."""
        return sum(seconds_spent(self.run, [self.variant], case) for case in self._cases())

    def shortfall(self) -> Shortfall | None:
        if self.was_cut_short:
            return "outage" if self.has_met_an_outage else "lost_client"
        if self.next_level() is not None:
            return "max_search_time" if self.seconds >= self.max_seconds else None
        met, missed = bracket(self.probes())
        return "max_level" if met and not missed else "lowest_level" if missed and not met else None

    def next_level(self) -> float | None:
        """The level to try next, if there is time."""
        probes = self.probes()
        if self.run.failure(self.variant, None) or self.was_cut_short:
            return None
        if not probes:
            return self._rounded(min(self.first.level, self.max_level))
        met, missed = bracket(probes)
        if missed and self.more_clients(missed):
            return missed
        if missed and not probes[missed].is_sure and self._trials(missed) < _TRIALS_FOR_A_DOUBTFUL_MISS:
            return missed
        if met and self._trials(met) < (self.run.budget.num_trials or 1):
            return met
        if new := self._untried_level(met, missed):
            return new
        return met if met and not probes[met].is_sure else None

    @property
    def clients(self) -> int:
        """The most clients that a probe has had."""
        trials = (trial for case in self._cases() for trial in self.run.trials(self.variant, case))
        return max([self.run.experiment.options.get("clients", 1), *map(client_count, trials)])

    def more_clients(self, level: float) -> int | None:
        """Return how many clients to try a level with, if its own were the limit and there are cores for more."""
        case = self.first.at_level(level)
        trials, found = self.run.trials(self.variant, case), judge(self.run, self.variant, case)
        if not (trials and found and found.limited_by == CLIENT) or self.run.experiment.options.get("ray"):
            return None
        used, free = client_count(trials[-1]), int(idle_cores(trials[-1]) + _NEARLY_A_CORE)
        most = min(self.run.environment["cores"], case.concurrency or len(arrivals(trials[-1])))
        wanted = min(max(self.clients, used + min(used, free)), most)
        return wanted if wanted > used else None

    def _untried_level(self, met: float | None, missed: float | None) -> float | None:
        if met and missed:
            middle = self._rounded(sqrt(met * missed))
            return middle if missed > _CLOSE_ENOUGH * met and met < middle < missed else None
        if met:
            doubled = self._rounded(min(2 * met, self.max_level))
            return doubled if doubled > met else None
        assert missed
        failure = self.run.failure(self.variant, self.first.at_level(missed))
        lowest = 1 if self.first.concurrency else _LOWEST * self.first.level
        is_hopeless = missed <= _CLOSE_ENOUGH * lowest or (failure and failure.status == "too_long")
        return None if is_hopeless else self._rounded(missed / 2)

    def _trials(self, level: float) -> int:
        return len(self.run.trials(self.variant, self.first.at_level(level)))

    def _rounded(self, level: float) -> float:
        """A whole number of users, or a rate or speed to three digits."""
        if self.first.concurrency:
            return max(1, round(level))
        short = float(f"{level:.3g}")
        return int(short) if short.is_integer() else short


def bracket(probes: dict[float, Judgement]) -> tuple[float | None, float | None]:
    """The lowest level that missed the SLO, after the highest below it that met it."""
    missed = min((level for level, probe in probes.items() if not probe.is_met), default=None)
    return max((level for level in probes if not missed or level < missed), default=None), missed


def next_action(run: Run, one_at_a_time: bool = False) -> TrialAction | None:
    """The next probe. Variants take turns, so that a change in the machine or the network meets them alike."""
    for first in run.header.experiment.cases:
        searches = [Search(run, name, first) for name in run.experiment.names]
        for search in searches if one_at_a_time else sorted(searches, key=lambda one: one.seconds):
            if search.seconds < search.max_seconds and (level := search.next_level()):
                round = Round(0, 1, 0, alone=search.variant if one_at_a_time else None)
                action = trial_action(run, [search.variant], first.at_level(level), round)
                more, slo, title = search.more_clients(level), Slo.of(run.experiment), _title(search, level)
                return replace(action, must_meet=slo, clients=more or search.clients, afresh=bool(more), title=title)
    return None


def _title(search: Search, level: float) -> str:
    probes, name = search.probes(), f"{search.variant}: " if len(search.run.experiment.names) > 1 else ""
    action = "Confirming" if level in probes else f"Probe {len(probes) + 1}:"
    if more := search.more_clients(level):
        action = f"The client was the limit. Trying {more} clients at"
    spent = f"{search.seconds:,.0f} of {search.max_seconds:,g} s used"
    return f"{name}{action} {search.first.level_kind} {level:,.10g} (at most {search.max_level:,.10g}; {spent})"
