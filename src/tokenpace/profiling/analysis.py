"""The figures of a profile: each part's time, the check on their sum, and where variants differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from statistics import median

from tokenpace.metrics.formulas import completed
from tokenpace.metrics.values import of_trial
from tokenpace.profiling import kinds
from tokenpace.profiling.differences import difference, paired_passes
from tokenpace.records import Case, Notice, Run, notice
from tokenpace.records.profile import KINDS, PARTS, PHASES, OperatorTime, Part, Pass, Phase
from tokenpace.stats.intervals import ALPHA, Figure, figure
from tokenpace.summary import repeats
from tokenpace.summary.schema import Analysis
from tokenpace.summary.schema.profile import Difference, OperatorFigures, PartFigures, PhaseFigures
from tokenpace.summary.single import AnalysisHooks, baseline_name, compare_variants, describe

_MOST_OPERATORS = 10
MOST_MISMATCH = 0.15
_MOST_UNPLACED = 0.5
_LEAST_PAIRS = 6  # to blame the hooks, since a few passes can agree by luck


def _summarize(run: Run, baseline: str | None) -> Analysis:
    analysis = describe(run)
    chosen = baseline_name(analysis, baseline)
    _add_profile(analysis, run, chosen)
    return compare_variants(analysis, run, chosen)


def _add_profile(analysis: Analysis, run: Run, baseline: str) -> None:
    """Add a profile's parts, phases, differences and warnings."""
    experiment, figures = run.experiment, analysis.figures
    rows = product(experiment.cases, PHASES, sorted(experiment.names, key=lambda name: name != baseline))
    profiles = [_Profile(run, name, case, phase) for case, phase, name in rows if not run.failure(name, case)]
    profiles = [one for one in profiles if one.profiled]
    figures["profile"] = [part for one in profiles for part in one.part_figures()]
    figures["profile_phases"] = [one.phase_figures() for one in profiles]
    figures["profile_differences"] = list(_differences(run, baseline, profiles))
    # A profile takes few trials by design, and its own figures come with their own checks.
    analysis.notices = [one for one in analysis.notices if one.code not in ("noisy", "single_trial")]
    analysis.notices += _notices(profiles, len(experiment.variants) > 1)


@dataclass(frozen=True)
class _Profile:
    """One phase of one row."""

    run: Run
    variant: str
    case: Case
    phase: Phase

    @cached_property
    def profiled(self) -> list[Pass]:
        jobs = self.run.part_times(self.variant, self.case)
        return [one for job in jobs for one in job.passes if one.phase == self.phase and one.parts]

    @cached_property
    def seconds(self) -> dict[Part, float]:
        """Each part's median. Nothing scales them, so their sum is free to disagree with the unprofiled pass."""
        return {part: median((one.parts or {}).get(part, 0) for one in self.profiled) for part in PARTS}

    @cached_property
    def total(self) -> float:
        return sum(self.seconds.values()) or median(one.seconds for one in self.profiled)

    @cached_property
    def neighbours(self) -> list[tuple[float, float]]:
        """The seconds of profiled passes, each with those of the unprofiled pass nearest in time.

        For a step that is the step beside it. A prefill, or a lone step, has only its like in the trial before.
        """
        jobs, pairs = self.run.part_times(self.variant, self.case), []
        for job in jobs:
            steps = {(one.batch, one.step): one for one in job.passes if one.phase == self.phase == "decode"}
            for (batch, step), one in steps.items():
                if step % 2 and (following := steps.get((batch, step + 1))):
                    profiled, unprofiled = (one, following) if one.parts else (following, one)
                    pairs.append((profiled.seconds, unprofiled.seconds))
        if pairs:
            return pairs
        trials = {(trial.round, trial.index): trial for trial in self.run.trials(self.variant, self.case)}
        for job in jobs:
            own = [one.seconds for one in job.passes if one.phase == self.phase and one.parts]
            trial = trials.get((job.round, job.index))
            if own and trial and (ms := of_trial("ttft_ms" if self.phase == "prefill" else "itl_ms", trial)):
                pairs.append((median(own), ms / 1000))
        return pairs

    @cached_property
    def unprofiled_ms(self) -> Figure:
        return figure([1000 * seconds for _, seconds in self.neighbours])

    @property
    def was_slowed(self) -> bool:
        """Whether the hooks surely slowed it, and by much. A prefill that took turns had hand-overs to slow it too."""
        if self.phase == "prefill" and any(job.took_turns for job in self.run.part_times(self.variant, self.case)):
            return False
        is_sure = len(self.neighbours) >= _LEAST_PAIRS and (self.ratio["low"] or 0) > 1
        return is_sure and (self.ratio["value"] or 0) > 1 + MOST_MISMATCH

    @property
    def mismatch(self) -> float:
        """How far the parts' sum is from the unprofiled pass, as a share of that."""
        return 1000 * self.total / unprofiled - 1 if (unprofiled := self.unprofiled_ms["value"]) else 0

    @cached_property
    def ratio(self) -> Figure:
        return figure([profiled / unprofiled for profiled, unprofiled in self.neighbours])

    @cached_property
    def operators(self) -> list[OperatorTime]:
        traced = self.run.operator_times.get((self.variant, self.case))
        return kinds.operators(traced, self.phase, self.seconds) if traced else []

    def part_figures(self) -> Iterator[PartFigures]:
        for part, seconds in self.seconds.items():
            own = [one for one in self.operators if one.part == part]
            by_kind = {kind: 1000 * sum(one.seconds for one in own if one.kind == kind) for kind in KINDS}
            read = self._read_bytes(part)
            yield PartFigures(
                variant=self.variant,
                case=self.case.sizes(),
                phase=self.phase,
                part=part,
                ms=1000 * seconds,
                share=seconds / self.total,
                kinds=by_kind if own else None,
                read_bytes=read,
                bandwidth_use=self._bandwidth_use(read, seconds),
            )

    def phase_figures(self) -> PhaseFigures:
        traced = self.run.operator_times.get((self.variant, self.case))
        longest = sorted((one for one in self.operators if one.name), key=lambda one: -one.seconds)[:_MOST_OPERATORS]
        usual = self.unprofiled_ms["value"]
        return PhaseFigures(
            variant=self.variant,
            case=self.case.sizes(),
            phase=self.phase,
            unprofiled_ms=self.unprofiled_ms,
            parts_ms=1000 * self.total,
            passes=len(self.profiled),
            profiled_ratio=self.ratio,
            traced_ratio=kinds.traced_ratio(traced, self.phase, usual / 1000) if traced and usual else None,
            on_gpu=traced.on_gpu if traced and traced.operators else None,
            operators=[
                OperatorFigures(operator=one.name, part=one.part, kind=one.kind, ms=1000 * one.seconds)
                for one in longest
            ],
            perfetto=traced.perfetto if traced else None,
        )

    def _read_bytes(self, part: Part) -> float | None:
        """The least that a part reads in a pass: its weights, of experts those in use, and in decoding the cache."""
        weights = self.run.part_times(self.variant, self.case)[0].weights.get(part)
        if not weights or (weights.expert_bytes and not weights.active_share):
            return None
        read = float(weights.dense_bytes)
        if weights.active_share:
            read += weights.expert_bytes * (1 - (1 - weights.active_share) ** self._distinct_tokens())
        if part == "attention" and self.phase == "decode":
            read += median(one.cache_bytes or 0 for one in self.profiled)
        return read

    def _distinct_tokens(self) -> float:
        """How many tokens of a pass pick experts of their own. Copies of one prompt pick the same."""
        traces, size = completed(self.run.trials(self.variant, self.case)[0]), self.case.batch_size or 1
        if not traces:
            return 1
        width = min(size, len(traces))
        if self.phase == "decode":
            return max(1, width * repeats.distinct_step_share(traces, size))
        return width * median(trace.prompt_tokens for trace in traces) * repeats.distinct_prompt_share(traces, size)

    def _bandwidth_use(self, read: float | None, seconds: float) -> float | None:
        """A part's share of the bandwidth. It is null above 1, where weights were cached or the limit is too low."""
        limits = self.run.limits.get(self.variant)
        share = read / limits.bandwidth / seconds if limits and read and seconds else None
        return share if share and share <= 1 else None


def _differences(run: Run, baseline: str, profiles: Sequence[_Profile]) -> Iterator[Difference]:
    """Set each variant against the baseline. The wholes' intervals hold together at 95%, and so do the parts'."""
    others = [one for one in profiles if one.variant != baseline]
    margin = run.experiment.options["margin"]
    for one in others:
        pairs = paired_passes(run.part_times(baseline, one.case), run.part_times(one.variant, one.case), one.phase)
        if not pairs.groups or run.failure(baseline, one.case):
            continue
        is_restarted = not any(run.loaded[name].start.in_caller for name in (baseline, one.variant))
        for part in (None, *PARTS):
            alpha = ALPHA / len(others) / (len(PARTS) if part else 1)
            estimate, verdict = difference(pairs, part, alpha, margin, pairs.rounds if is_restarted else 1)
            ms, half_widths = 1000 * estimate.centre, estimate.half_widths
            low, high = (ms - 1000 * half_widths[0], ms + 1000 * half_widths[1]) if half_widths else (None, None)
            yield Difference(
                baseline=baseline,
                variant=one.variant,
                case=one.case.sizes(),
                phase=one.phase,
                part=part,
                ms=Figure(value=ms, low=low, high=high),
                verdict=verdict,
            )


def _notices(profiles: Sequence[_Profile], has_variants: bool) -> Iterator[Notice]:
    """Warn of each fault once, for the profile that has it worst."""

    def where(one: _Profile) -> dict[str, str]:
        return {"phase": one.phase, "where": f"{one.variant}, {one.case}" if has_variants else str(one.case)}

    slowed = [one for one in profiles if one.was_slowed]
    if worst := max(slowed, key=lambda one: one.ratio["value"] or 0, default=None):
        yield notice("profiler_overhead", added=(worst.ratio["value"] or 1) - 1, **where(worst))
    # Only a step has unprofiled neighbours near enough in time for this to be the profile's fault.
    apart = [one for one in profiles if one.phase == "decode" and not one.was_slowed]
    worst = max(apart, key=lambda one: abs(one.mismatch), default=None)
    if worst and abs(worst.mismatch) > MOST_MISMATCH:
        yield notice("parts_mismatch", share=1 + worst.mismatch, **where(worst))
    worst = max(profiles, key=lambda one: one.seconds["other"] / one.total, default=None)
    if worst and (share := worst.seconds["other"] / worst.total) > _MOST_UNPLACED:
        yield notice("unplaced_time", share=share, **where(worst))


HOOKS = AnalysisHooks(_summarize)
