"""All the figures of one run."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tokenpace.records import Case, Notice, Run, notice
from tokenpace.stats.paired import speedups, steps_disagree
from tokenpace.stats.speedups import Speedup
from tokenpace.summary import rows, serving
from tokenpace.summary.comparisons import VariantResults, add_comparisons
from tokenpace.summary.gate import add_gate
from tokenpace.summary.noise import noise_notices
from tokenpace.summary.schema import Analysis, Figures

FORMAT = 1  # of the summary's JSON, which is not that of the results file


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
        findings=[],
        warnings=[],
        service_levels=serving.service_levels(run, found) if experiment.options.get("slo") else [],
    )
    notices = [*run.notices, *_run_notices(run, len(found)), *serving.serving_notices(run, found)]
    return Analysis(figures, _once_each(notices, len(variants)) + noise_notices(run, found))


def summarize(run: Run) -> Analysis:
    """The figures of a run, with each variant compared with the first."""
    analysis, experiment = describe(run), run.experiment

    def estimate(baseline: VariantResults, variant: VariantResults, case: Case) -> dict[str, Speedup]:
        return speedups(run, baseline.variant, variant.variant, case)

    baseline, *others = (VariantResults(run, name, name) for name in experiment.names)
    for other in others:
        add_comparisons(analysis, baseline, other, experiment.cases, estimate, experiment.options["margin"])
    analysis.notices += _step_notices(run, analysis.figures)
    add_gate(analysis.figures, [(baseline, other) for other in others], experiment.options)
    return analysis


def _run_notices(run: Run, rows_begun: int) -> Iterator[Notice]:
    if any(limits.disturbed for limits in run.limits.values()):
        yield notice("disturbed_limits")
    if not run.finished:
        yield notice("incomplete", begun=rows_begun, planned=len(run.experiment.cases) * len(run.experiment.variants))


def _step_notices(run: Run, figures: Figures) -> Iterator[Notice]:
    """Say where steps were taken and not trusted, or asked for and not taken."""
    baseline, *others = run.experiment.names
    for variant, case in product(others, run.experiment.cases):
        if found := steps_disagree(run, baseline, variant, case):
            metric, by_steps, by_trials = found
            values = {"steps": by_steps.overall.figure()["value"], "trials": by_trials.overall.figure()["value"]}
            yield notice(
                "steps_disagree", baseline=baseline, variant=variant, case=str(case), metric=metric.label, **values
            )
    was_asked = run.experiment.options.get("interleave") == "steps" and figures["comparisons"]
    if was_asked and not any(run.stepped_trials(baseline, case) for case in run.experiment.cases):
        yield notice("no_effect.steps")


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
