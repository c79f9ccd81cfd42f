"""All the figures of one run."""

from tokenpace.records import Run
from tokenpace.stats.multiplicity import paired_alpha
from tokenpace.stats.samples import Samples
from tokenpace.stats.speedups import LogSpeeds, Speedup, paired
from tokenpace.summary import rows, serving
from tokenpace.summary.comparisons import VariantResults, add_comparisons
from tokenpace.summary.gate import add_gate
from tokenpace.summary.noise import noise_warnings
from tokenpace.summary.schema import Figures, Warning

FORMAT = 1


def describe(samples: Samples) -> Figures:
    """The rows and their warnings, with nothing compared yet."""
    run, header = samples.run, samples.run.header
    found = [row for case in header.cases for one in header.variants if (row := rows.row(samples, one, case))]
    variants = [rows.variant_info(run, variant) for variant in header.variants]
    libraries = next((variant["libraries"] for variant in variants if variant["libraries"]), {})
    threads = next((one["settings"]["threads"] for one in variants if "threads" in one["settings"]), None)
    return Figures(
        format=FORMAT,
        command=header.command,
        environment=header.environment | {"libraries": libraries, "threads": threads},
        variants=variants,
        rows=found,
        comparisons=[],
        findings=[],
        warnings=_notices(run, len(found)) + serving.serving_warnings(run, found) + noise_warnings(samples, found),
        service_levels=serving.service_levels(run, found) if header.plan.get("slo") else [],
    )


def summarize(run: Run) -> Figures:
    samples, plan, alpha = Samples(run), run.header.plan, paired_alpha(run)
    figures = describe(samples)

    def estimate(before: LogSpeeds, after: LogSpeeds, alone: bool) -> Speedup | None:
        return paired(before, after, alpha, alone)

    baseline, *others = (VariantResults(samples, variant.name, variant.name) for variant in run.header.variants)
    for other in others:
        add_comparisons(figures, baseline, other, run.header.cases, estimate, plan["margin"])
    add_gate(figures, [(baseline, other) for other in others], plan["fail_if_slower"], plan["fail_if_memory_grows"])
    return figures


def _notices(run: Run, rows_reached: int) -> list[Warning]:
    owners: dict[tuple[str, str], list[str | None]] = {}
    for notice in run.notices:
        owners.setdefault((notice.code, notice.message), []).append(notice.variant)
    warnings = []
    for (code, message), names in owners.items():
        is_general = None in names or len(names) == len(run.header.variants)
        warnings.append(
            Warning(code=code, message=message if is_general else f"{', '.join(map(str, names))}: {message}")
        )
    if any(limits.disturbed for limits in run.limits.values()):
        message = "The machine was busy while its limits were measured, so they may be low and their use too high."
        warnings.append(Warning(code="disturbed_limits", message=message))
    if not run.finished:
        planned = len(run.header.cases) * len(run.header.variants)
        message = f"The run stopped early, with {rows_reached} of {planned} rows begun. Repeat it with --resume."
        warnings.append(Warning(code="incomplete", message=message))
    return warnings
