"""All the figures of one run."""

from tokenpace.metrics.table import Metric
from tokenpace.metrics.values import log_speeds
from tokenpace.records import Case, Run
from tokenpace.stats.multiplicity import paired_alpha
from tokenpace.stats.speedups import Speedup, paired
from tokenpace.summary import rows, serving
from tokenpace.summary.comparisons import VariantResults, add_comparisons
from tokenpace.summary.gate import add_gate
from tokenpace.summary.noise import noise_warnings
from tokenpace.summary.schema import Figures, Warning

FORMAT = 1  # of the summary's JSON, which is not that of the results file


def describe(run: Run) -> Figures:
    """The rows and their warnings, with nothing compared yet."""
    experiment = run.experiment
    found = rows.all_rows(run)
    variants = [rows.variant_info(run, variant) for variant in experiment.variants]
    libraries = next((variant["libraries"] for variant in variants if variant["libraries"]), {})
    threads = next((one["settings"]["threads"] for one in variants if "threads" in one["settings"]), None)
    return Figures(
        format=FORMAT,
        command=experiment.command,
        environment=run.environment | {"libraries": libraries, "threads": threads},
        variants=variants,
        rows=found,
        comparisons=[],
        findings=[],
        warnings=_notices(run, len(found)) + serving.serving_warnings(run, found) + noise_warnings(run, found),
        service_levels=serving.service_levels(run, found) if experiment.options.get("slo") else [],
    )


def summarize(run: Run) -> Figures:
    """The figures of a run, with each variant compared with the first."""
    figures, experiment, alpha = describe(run), run.experiment, paired_alpha(run.experiment)

    def estimate(baseline: VariantResults, variant: VariantResults, case: Case, metric: Metric) -> Speedup | None:
        before, after = (log_speeds(metric.name, one.trials(case)) for one in (baseline, variant))
        return paired(before, after, alpha, any(trial.alone for trial in variant.trials(case)))

    baseline, *others = (VariantResults(run, name, name) for name in experiment.names)
    for other in others:
        add_comparisons(figures, baseline, other, experiment.cases, estimate, experiment.options["margin"])
    add_gate(figures, [(baseline, other) for other in others], experiment.options)
    return figures


def _notices(run: Run, rows_reached: int) -> list[Warning]:
    owners: dict[tuple[str, str], list[str | None]] = {}
    for notice in run.notices:
        owners.setdefault((notice.code, notice.message), []).append(notice.variant)
    warnings = []
    for (code, message), names in owners.items():
        is_general = None in names or len(names) == len(run.experiment.variants)
        warnings.append(
            Warning(code=code, message=message if is_general else f"{', '.join(map(str, names))}: {message}")
        )
    if any(limits.disturbed for limits in run.limits.values()):
        message = "The machine was busy while its limits were measured, so they may be low and their use too high."
        warnings.append(Warning(code="disturbed_limits", message=message))
    if not run.finished:
        planned = len(run.experiment.cases) * len(run.experiment.variants)
        message = f"The run stopped early, with {rows_reached} of {planned} rows begun. Repeat it with --resume."
        warnings.append(Warning(code="incomplete", message=message))
    return warnings
