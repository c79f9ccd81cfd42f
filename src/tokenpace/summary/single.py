"""All the figures of one run."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from tokenpace.commands import feature_hooks
from tokenpace.records import Case, Notice, Run, notice
from tokenpace.stats.speedups import Speedup
from tokenpace.stats.within_run import never_restarted, speedups, steps_disagree
from tokenpace.summary import capacity, rows
from tokenpace.summary.comparisons import Estimator, add_comparisons
from tokenpace.summary.deviations import deviation_notices
from tokenpace.summary.gate import add_gate
from tokenpace.summary.names import named
from tokenpace.summary.noise import noise_notices
from tokenpace.summary.quality import add_quality
from tokenpace.summary.rankings import rankings
from tokenpace.summary.schema import Analysis, Figures
from tokenpace.summary.speculation import speculation_notices
from tokenpace.summary.traffic.notices import traffic_notices
from tokenpace.summary.variant_results import VariantResults

FORMAT = 1  # of the summary's JSON, which is not that of the results file


@dataclass(frozen=True)
class AnalysisHooks:
    """How a feature's records become figures."""

    summarize: Callable[[Run, str | None], Analysis]  # given the baseline that the user named, if any
    reported: Callable[[Run], Run] = lambda run: run  # the part of a run that gives its rows


def describe(run: Run) -> Analysis:
    """The rows and their warnings, with nothing compared yet."""
    experiment = run.experiment
    found = rows.all_rows(run)
    variants = [rows.variant_info(run, variant) for variant in experiment.variants]
    libraries = next((variant["libraries"] for variant in variants if variant["libraries"]), {})
    threads = next((one["settings"]["threads"] for one in variants if "threads" in one["settings"]), None)
    figures = Figures(
        format=FORMAT,
        command=experiment.command,
        environment=run.environment | {"libraries": libraries, "threads": threads},
        variants=variants,
        rows=found,
        comparisons=[],
        rankings=[],
        findings=[],
        warnings=[],
        service_levels=capacity.service_levels(run, found),
    )
    notices = [*run.notices, *_run_notices(run, len(found)), *deviation_notices(found), *traffic_notices(run, found)]
    return Analysis(figures, _once_each(notices, len(variants)) + noise_notices(run, found))


def summarize(run: Run, baseline: str | None = None) -> Analysis:
    """The figures of a run, with each variant compared with the one that `baseline` names, or else the first.

    Any baseline makes as many pairs as the first does, so each interval keeps its share of the error rate.
    """
    return _hooks(run).summarize(run, baseline)


def as_reported(run: Run) -> Run:
    """Return the part of a run that gives its rows, which is all of it unless its feature says otherwise."""
    return _hooks(run).reported(run)


def _hooks(run: Run) -> AnalysisHooks:
    return feature_hooks(run.experiment.command, "analysis", AnalysisHooks(_summarize))


def _summarize(run: Run, baseline: str | None) -> Analysis:
    analysis = describe(run)
    return compare_variants(analysis, run, baseline_name(analysis, baseline))


def baseline_name(analysis: Analysis, baseline: str | None) -> str:
    """Return the full name of the variant that the user gave as the baseline, or else of the first."""
    variants = analysis.figures["variants"]
    return variants[0]["name"] if baseline is None else named(baseline, variants)


def compare_variants(analysis: Analysis, run: Run, baseline: str) -> Analysis:
    """Add the comparisons with the baseline, the rankings, quality and the gate to an analysis, and return it."""
    experiment = run.experiment
    names = sorted(experiment.names, key=lambda name: name != baseline)
    first, *others = variants = [VariantResults(run, name, name) for name in names]
    for other in others:
        capacity.add_ratios(analysis.figures["service_levels"], first, other)
    if experiment.is_search:
        return analysis  # Each variant had probes of its own, so what is compared is the load that each holds.
    estimate, margin = cache(paired_speedups), experiment.options["margin"]
    for other in others:
        add_comparisons(analysis, first, other, experiment.cases, estimate, margin)
    analysis.figures["rankings"] = rankings(variants, experiment.cases, estimate, margin)
    analysis.notices += step_notices(first, others)
    analysis.notices += _unmeasured_variation(first, others, estimate)
    add_quality(analysis, run)
    add_gate(analysis.figures, [(first, other) for other in others], experiment.options)
    return analysis


def paired_speedups(baseline: VariantResults, variant: VariantResults, case: Case) -> dict[str, Speedup]:
    """The speedups between two variants of one run."""
    return speedups(baseline.run, baseline.variant, variant.variant, case)


def _run_notices(run: Run, rows_begun: int) -> Iterator[Notice]:
    if any(loaded.start.in_caller for loaded in run.loaded.values()):
        yield notice("in_caller")
    yield from speculation_notices(run)
    if any(limits.disturbed for case in run.experiment.cases for limits in run.limits_in(case).values()):
        yield notice("disturbed_limits")
    if not run.finished and (run.experiment.is_search or run.experiment.is_race):
        yield notice("incomplete.search")
    elif not run.finished:
        yield notice("incomplete", begun=rows_begun, planned=len(run.experiment.cases) * len(run.experiment.variants))


def step_notices(baseline: VariantResults, others: Sequence[VariantResults]) -> Iterator[Notice]:
    """Say where steps were taken and not trusted, or asked for and not taken."""
    run, cases = baseline.run, baseline.run.experiment.cases
    for other, case in product(others, cases):
        if found := steps_disagree(run, baseline.variant, other.variant, case):
            metric, by_steps, by_trials = found
            names = {"baseline": baseline.label, "variant": other.label, "case": str(case), "metric": metric.label}
            values = {"steps": by_steps.overall.figure()["value"], "trials": by_trials.overall.figure()["value"]}
            yield notice("steps_disagree", **names, **values)
    was_compared = any(baseline.was_measured(case) and one.was_measured(case) for one, case in product(others, cases))
    was_asked = run.experiment.options.get("interleave") == "steps" and was_compared
    if was_asked and not any(run.sliced_trials(baseline.variant, case) for case in cases):
        yield notice("no_effect.steps")


def _unmeasured_variation(
    baseline: VariantResults, others: Sequence[VariantResults], estimate: Estimator
) -> Iterator[Notice]:
    """Warn of each variant whose intervals do not cover the variation between processes."""
    run = baseline.run
    for other in others:
        cases = (case for case in run.experiment.cases if baseline.was_measured(case) and other.was_measured(case))
        found = (one for case in cases for one in estimate(baseline, other, case).values() if one.overall.half_widths)
        if not all(one.covers_processes for one in found):
            why = never_restarted(run, baseline.variant, other.variant) or "few_rounds"
            yield notice(f"process_variation.{why}", baseline=baseline.label, variant=other.label)


def _once_each(notices: list[Notice], variants: int) -> list[Notice]:
    """Merge notices that differ only in their variant. One that holds for every variant names none."""
    groups: dict[str, list[Notice]] = {}
    for one in notices:
        groups.setdefault(json.dumps([one.kind, one.fields]), []).append(one)
    merged = []
    for group in groups.values():
        names = [one.variant for one in group if one.variant]
        is_general = len(names) < len(group) or len(names) == variants
        merged.append(replace(group[0], variant=None if is_general else ", ".join(names)))
    return merged
