"""Where the candidates of a tune stand: which are ruled out, which leads, and which could still beat it."""

from collections.abc import Sequence
from functools import cached_property
from math import inf, log
from statistics import NormalDist

from tokenpace.metrics.comparable import phases_differ
from tokenpace.metrics.table import METRICS
from tokenpace.policies import alternating
from tokenpace.records import ModelShape, Run, Settings, Trial
from tokenpace.stats.coverage import covering_quality
from tokenpace.stats.quality import Quality, is_over, quality
from tokenpace.summary.schema.tuning import Bar
from tokenpace.tuning.speeds import race_speeds

TOO_SLOW = "too slow: "  # begins the message of a screening that was stopped for being far behind a good candidate
_SURE = 2.3  # standard errors
_NEAR_ENOUGH = log(1.02)  # The race does not go on for the chance of a gain this small.
_WORTH_BUILDING_ON = log(1.2)  # behind the best of its generation, at most
# These settings change how the sums are done, and by no more than rounding what they come to.
_EXACT_KEYS = ("threads", "attention", "compile", "prefill_step_size")
_EXACT_VALUES = [("kv_cache", "static"), ("kv_cache", "dynamic"), ("server_args", "-fa off")]
_MOST_MEMORY_FOR_A_PAIR = 0.85
_GPU_MEMORY_KINDS = ("cuda", "host_rss", "reserved_gpu")


class Standings:
    """A view of a tune's records. If the leader falls, those that it outran in trials are back in the race."""

    def __init__(self, run: Run) -> None:
        options = run.experiment.options
        self.run = run
        self.case = run.experiment.cases[0]
        self.baseline = run.experiment.names[0]
        self.goal: str = options["goal"]
        self.max_kl: float | None = options["max_kl"]
        self.max_memory: int | None = options["max_memory"]
        self.builds_on: dict[str, list[str]] = options["builds_on"]
        self.speeds = race_speeds(run.race.trials, self.goal, run.race.resumed_at)
        # Each candidate's first trial, which is its screening.
        self.screened: dict[str, Trial] = {trial.variant: trial for trial in reversed(run.race.trials)}
        score = quality if self.max_kl is None else covering_quality
        self.scores = {name: score(run, name) for name in run.experiment.names} if options.get("quality") else {}

    @cached_property
    def bars(self) -> dict[str, Bar]:
        """The candidates that are ruled out, and by what."""
        return {name: bar for name in self.run.experiment.names if (bar := self._bar(name))}

    def _bar(self, name: str) -> Bar | None:
        if failure := self.run.failure(name, self.case):
            if failure.status != "timeout":
                return "failed"
            return "too_slow" if failure.message.startswith(TOO_SLOW) else "timeout"
        if self._is_too_large(name):
            return "memory"
        if name != self.baseline and self.max_kl is not None:
            if isinstance(self.scores.get(name), str):
                return "unscored"
            if (score := self.quality(name)) and is_over(score.kl["value"] or 0, self.max_kl):
                return "quality"
        return "incomparable" if name in self.screened and not self._is_comparable(name) else None

    def _is_too_large(self, name: str) -> bool:
        """Whether a candidate is over --max-memory, or has run and not shown that it is within it."""
        if not self.max_memory:
            return False
        if name not in self.screened:
            return self.weights(name) > self.max_memory
        peak = self.memory(name)
        return peak is None or peak > self.max_memory

    def _is_comparable(self, name: str) -> bool:
        if name not in self.speeds.places:
            return False
        first, own = self.screened.get(self.baseline), self.screened[name]
        return not (METRICS[self.goal].phase and first and phases_differ([first], [own]))

    def settings(self, name: str) -> Settings:
        return next(variant.settings for variant in self.run.experiment.variants if variant.name == name)

    def weights(self, name: str) -> int:
        return (self.run.loaded[name].weights_bytes or 0) if name in self.run.loaded else 0

    def memory(self, name: str) -> float | None:
        """A candidate's highest peak in any trial. A meter that does not see the GPU reads less than the weights."""
        peak = self._peaks.get(name)
        return peak and max(peak, self.weights(name))

    @cached_property
    def _peaks(self) -> dict[str, float]:
        peaks: dict[str, float] = {}
        run, race = self.run, self.run.race
        for trial in (*race.trials, *race.superseded_trials, *run.all_trials(run.experiment.names, self.case)):
            if peak := trial.readings.get("peak_memory_bytes"):
                peaks[trial.variant] = max(peak, peaks.get(trial.variant, 0))
        return peaks

    def fit_together(self, names: Sequence[str], share: float) -> bool:
        """Whether these candidates' peaks add up to no more than this share of the memory that they are in."""
        machine = self.run.environment
        gpus = [size for gpu in machine["gpus"] if isinstance(size := gpu.get("memory_bytes"), int)]
        on_gpu = [name for name in names if gpus and self.run.loaded[name].memory_kind in _GPU_MEMORY_KINDS]
        on_host = [name for name in names if name not in on_gpu]
        return all(
            len(own) < 2 or sum(self.memory(name) or self.weights(name) for name in own) <= share * room
            for own, room in ((on_gpu, max(gpus, default=0)), (on_host, machine["memory_bytes"]))
        )

    def must_run_alone(self, pair: Sequence[str]) -> bool:
        return alternating.is_required(self.run) or not self.fit_together(pair, _MOST_MEMORY_FOR_A_PAIR)

    @property
    def has_no_reference(self) -> bool:
        """Whether the baseline failed to give the speed, or the quality, that the others are measured against."""
        is_unscored = self.max_kl is not None and isinstance(self.scores.get(self.baseline), str)
        return is_unscored or bool(self.run.failure(self.baseline, self.case))

    def quality(self, name: str) -> Quality | None:
        return score if isinstance(score := self.scores.get(name), Quality) else None

    def awaits_score(self, name: str) -> bool:
        return name in self.scores and self.scores[name] is None

    def is_suspect(self, name: str) -> bool:
        """Whether a candidate is unscored, and no other with the same arithmetic has passed in its place."""
        if not self.awaits_score(name):
            return False
        passed = (other for other in self.scores if self.quality(other) and self.bars.get(other) != "quality")
        return all(_arithmetic(self.settings(other)) != _arithmetic(self.settings(name)) for other in passed)

    def challenger(self, names: Sequence[str]) -> str | None:
        """The first of these other than the baseline, unless it is surely no better than that."""
        name = next((name for name in names if name != self.baseline), None)
        return name if name and (self.baseline in self.bars or self.may_beat(name, self.baseline)) else None

    @cached_property
    def ranked(self) -> list[str]:
        """The candidates that have run and are not ruled out, the fastest first."""
        standing = (name for name in self.run.experiment.names if name in self.screened and name not in self.bars)
        return sorted(standing, key=self.speeds.of, reverse=True)

    @cached_property
    def cleared(self) -> list[str]:
        """Those of them that are known to be within every limit."""
        return [name for name in self.ranked if self.max_kl is None or not self.awaits_score(name)]

    def may_beat(self, name: str, other: str, by: float = 0) -> bool:
        """Whether the race leaves it open that one candidate is faster than another, by more than this log ratio."""
        lead, error = self.speeds.lead(name, other)
        return lead + _SURE * error > by

    def rivals(self) -> list[str]:
        """The candidates that may yet beat the leader by enough to matter, the most promising first."""
        if not self.ranked:
            return []
        leader, *others = self.ranked
        rivals = (name for name in others if self.may_beat(name, leader, _NEAR_ENOUGH))
        return sorted(rivals, key=lambda name: _expected_gain(*self.speeds.lead(name, leader)), reverse=True)

    def untried(self) -> list[str]:
        """The candidates that are still to be screened: by generation, and then those that build on the fastest."""
        waiting = (name for name in self.run.experiment.names if name not in self.screened and name not in self.bars)

        def order(name: str) -> tuple[int, float]:
            slowest_parent = min(map(self.speeds.of, self.builds_on.get(name, ())), default=-inf)
            return 0 if self.goes_first(name) else max(1, self._generations[name]), -slowest_parent

        return sorted((name for name in waiting if not self.held_back_by(name)), key=order)

    def goes_first(self, name: str) -> bool:
        """Whether a candidate builds on no other, and is quick to try."""
        return name not in self.builds_on and not self.settings(name).get("compile")

    def held_back_by(self, name: str) -> str | None:
        """One that a candidate builds on and that has not done well, or a broken one that it only runs differently."""
        own = self.settings(name)
        broken = ((other, self.settings(other)) for other, bar in self.bars.items() if bar == "quality")
        alike = [other for other, its in broken if its.items() <= own.items() and _arithmetic(its) == _arithmetic(own)]
        behind = [parent for parent in self.builds_on.get(name, ()) if not self._does_well(parent)]
        return next(iter(behind + alike), None)

    def _does_well(self, name: str) -> bool:
        if name not in self.speeds.places or (name in self.bars and not self._only_its_cache_is_too_large(name)):
            return False
        peers = (other for other in self.ranked if self._generations[other] <= self._generations[name])
        return self.speeds.of(next(peers, name)) - self.speeds.of(name) <= _WORTH_BUILDING_ON

    def _only_its_cache_is_too_large(self, name: str) -> bool:
        """Whether it would be within --max-memory without its KV cache, so that a smaller cache may bring it in."""
        shape, peak = self.run.loaded[name].shape, self.memory(name)
        if not (self.bars[name] == "memory" and isinstance(shape, ModelShape) and peak and self.max_memory):
            return False
        batch = self.screened[name].traces[: self.case.batch_size]
        cache = sum(shape.kv_cache_bytes(trace.prompt_tokens + trace.generated_tokens) for trace in batch)
        return peak - cache <= self.max_memory

    @cached_property
    def _generations(self) -> dict[str, int]:
        """How many candidates in a row each builds on."""
        generations: dict[str, int] = {}
        for name in self.run.experiment.names:
            generations[name] = 1 + max((generations[parent] for parent in self.builds_on.get(name, ())), default=-1)
        return generations


def _arithmetic(settings: Settings) -> Settings:
    """The settings that can change a model's predictions."""
    return {
        key: value for key, value in settings.items() if key not in _EXACT_KEYS and (key, value) not in _EXACT_VALUES
    }


def _expected_gain(lead: float, error: float) -> float:
    """The mean of a normal lead, with any loss counted as nothing."""
    z = lead / error
    return lead * NormalDist().cdf(z) + error * NormalDist().pdf(z)
