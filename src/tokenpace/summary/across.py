"""Several runs together: side by side, or the second judged against the first."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tokenpace.errors import InputError
from tokenpace.metrics.table import Metric
from tokenpace.metrics.values import log_speeds
from tokenpace.records import Case, Run
from tokenpace.stats.multiplicity import shared_alpha
from tokenpace.stats.speedups import Speedup, unpaired
from tokenpace.summary.comparisons import VariantResults, add_comparisons
from tokenpace.summary.gate import add_gate
from tokenpace.summary.schema import Figures, Warning
from tokenpace.summary.single import describe, summarize

# Facts of the environment that change by themselves, or are compared as a variant's settings.
_INCIDENTAL = ("date", "load_average", "threads", "libraries", "cpu_cache_bytes")
# Options that change the work of a case.
_WORK = ("dataset_digest", "chat", "template_arg", "ignore_eos", "samples", "requests", "duration", "arrivals")
_LISTED = 6


def overlay(runs: dict[str, Run]) -> Figures:
    """Put runs side by side under their labels, each with its own comparisons."""
    _require_one_command(runs)
    figures = _merged({label: summarize(run) for label, run in runs.items()})
    (first_label, first), *others = runs.items()
    for label, run in others:
        figures["warnings"] += _changes(f"{first_label} to {label}", _machine(first), _machine(run))
    return figures


def compare(runs: dict[str, Run], options: Mapping[str, Any]) -> Figures:
    """Judge the second of two runs against the first, with the options of `tokenpace compare`."""
    _require_one_command(runs)
    figures = _merged({label: describe(run) for label, run in runs.items()})
    old, new = (
        {name: VariantResults(run, name, label_of(label, name)) for name in run.experiment.names}
        for label, run in runs.items()
    )
    if len(old) == len(new) == 1:  # two files of one variant each always match
        new = dict(zip(old, new.values(), strict=True))
    matched = [(results, new[name]) for name, results in old.items() if name in new]
    before, after = (run.experiment for run in runs.values())
    cases = [case for case in before.cases if case in after.case_numbers]
    alpha = shared_alpha(before.command, Counter(case.generation_tokens for case in cases), len(matched))

    def estimate(baseline: VariantResults, variant: VariantResults, case: Case, metric: Metric) -> Speedup | None:
        first, second = (list(log_speeds(metric.name, one.trials(case)).values()) for one in (baseline, variant))
        return unpaired(first, second, alpha, options["drift"])

    for baseline, variant in matched:
        add_comparisons(figures, baseline, variant, cases, estimate, options["margin"])
        figures["warnings"] += _changes(f"{baseline.label} to {variant.label}", _setup(baseline), _setup(variant))
    figures["warnings"] += _unmatched(old, new) + _unmatched(new, old)
    add_gate(figures, [(results, new.get(name)) for name, results in old.items()], options)
    return figures


def _require_one_command(runs: dict[str, Run]) -> None:
    if len({run.experiment.command for run in runs.values()}) > 1:
        kinds = ", ".join(f"{label} is from `{run.experiment.command}`" for label, run in runs.items())
        raise InputError(f"these files measure different things: {kinds}")


def label_of(file: str, variant: str) -> str:
    return file if variant == "default" else f"{file}: {variant}"


def _merged(parts: dict[str, Figures]) -> Figures:
    def gathered(key: str, *names: str) -> list[Any]:
        lists: Iterable[tuple[str, Any]] = ((label, dict(part)[key]) for label, part in parts.items())
        return [
            item | {name: label_of(label, item[name]) for name in names} for label, items in lists for item in items
        ]

    first = next(iter(parts.values()))
    return Figures(
        format=first["format"],
        command=first["command"],
        environment=first["environment"],
        variants=gathered("variants", "name"),
        rows=gathered("rows", "variant"),
        comparisons=gathered("comparisons", "baseline", "variant"),
        findings=gathered("findings", "baseline", "variant"),
        service_levels=gathered("service_levels", "variant"),
        warnings=[
            Warning(code=warning["code"], message=f"{label}: {warning['message']}")
            for label, part in parts.items()
            for warning in part["warnings"]
        ],
    )


def _machine(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.environment.items() if key not in _INCIDENTAL}


def _setup(side: VariantResults) -> dict[str, Any]:
    run = side.run
    loaded = run.loaded.get(side.variant)
    software = loaded.settings | {f"{k} version": v for k, v in loaded.libraries.items()} if loaded else {}
    return _machine(run) | software | {key: run.experiment.options.get(key) for key in _WORK}


def _changes(between: str, before: dict[str, Any], after: dict[str, Any]) -> list[Warning]:
    changes = [
        f"{key} {before.get(key)} -> {after.get(key)}" for key in before | after if before.get(key) != after.get(key)
    ]
    message = f"From {between}: {'; '.join(changes)}. Any of these may be what moved the figures."
    return [Warning(code="environment_differs", message=message)] if changes else []


def _unmatched(ours: dict[str, VariantResults], theirs: dict[str, VariantResults]) -> list[Warning]:
    def has(side: VariantResults | None, case: Any) -> bool:
        return bool(side and (side.trials(case) or side.run.failure(side.variant, case)))

    warnings = []
    for name, side in ours.items():
        lone = [str(c) for c in side.run.experiment.cases if has(side, c) and not has(theirs.get(name), c)]
        if lone:
            more = f"; and {len(lone) - _LISTED} more" if len(lone) > _LISTED else ""
            message = f"Only {side.label} has: {'; '.join(lone[:_LISTED])}{more}."
            warnings.append(Warning(code="unmatched_rows", message=message))
    return warnings
