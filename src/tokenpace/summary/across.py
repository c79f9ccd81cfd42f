"""Several runs together: side by side, or the second judged against the first."""

from collections.abc import Iterable
from typing import Any

from tokenpace.errors import InputError
from tokenpace.records import Run
from tokenpace.stats.multiplicity import shared_alpha
from tokenpace.stats.samples import Samples
from tokenpace.stats.speedups import LogSpeeds, Speedup, unpaired
from tokenpace.summary.comparisons import VariantResults, add_comparisons
from tokenpace.summary.gate import add_gate
from tokenpace.summary.schema import Figures, Warning
from tokenpace.summary.single import describe, summarize

_PASSING = ("date", "load_average", "threads", "libraries", "cpu_cache_bytes")
_WORK = ("dataset_digest", "chat", "template_arg", "ignore_eos", "samples", "requests", "duration", "arrivals")
_LISTED = 6


def overlay(runs: dict[str, Run]) -> Figures:
    """Runs by their labels, each with its own comparisons."""
    _require_one_command(runs)
    figures = _merged({label: summarize(run) for label, run in runs.items()})
    (first_label, first), *others = runs.items()
    for label, run in others:
        figures["warnings"] += _changes(f"{first_label} to {label}", _machine(first), _machine(run))
    return figures


def compare(runs: dict[str, Run], margin: float, drift: float, slower: float | None, memory: float | None) -> Figures:
    _require_one_command(runs)
    samples = {label: Samples(run) for label, run in runs.items()}
    figures = _merged({label: describe(one) for label, one in samples.items()})
    old, new = (
        {v.name: VariantResults(one, v.name, label_of(label, v.name)) for v in one.run.header.variants}
        for label, one in samples.items()
    )
    if len(old) == len(new) == 1:
        new = dict(zip(old, new.values(), strict=True))
    matched = [(side, new[name]) for name, side in old.items() if name in new]
    before, after = runs.values()
    cases = list(filter(set(after.header.cases).__contains__, before.header.cases))
    alpha = shared_alpha(before, cases, len(matched))

    def estimate(first: LogSpeeds, second: LogSpeeds, _: bool) -> Speedup | None:
        return unpaired(list(first.values()), list(second.values()), alpha, drift)

    for baseline, variant in matched:
        add_comparisons(figures, baseline, variant, cases, estimate, margin)
        figures["warnings"] += _changes(f"{baseline.label} to {variant.label}", _setup(baseline), _setup(variant))
    figures["warnings"] += _unmatched(old, new) + _unmatched(new, old)
    add_gate(figures, [(side, new.get(name)) for name, side in old.items()], slower, memory)
    return figures


def _require_one_command(runs: dict[str, Run]) -> None:
    if len({run.header.command for run in runs.values()}) > 1:
        kinds = ", ".join(f"{label} is from `{run.header.command}`" for label, run in runs.items())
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
    return {key: value for key, value in run.header.environment.items() if key not in _PASSING}


def _setup(side: VariantResults) -> dict[str, Any]:
    run = side.samples.run
    loaded = run.loaded.get(side.variant)
    software = loaded.settings | {f"{k} version": v for k, v in loaded.libraries.items()} if loaded else {}
    return _machine(run) | software | {key: run.header.plan.get(key) for key in _WORK}


def _changes(between: str, before: dict[str, Any], after: dict[str, Any]) -> list[Warning]:
    changes = [
        f"{key} {before.get(key)} -> {after.get(key)}" for key in before | after if before.get(key) != after.get(key)
    ]
    message = f"From {between}: {'; '.join(changes)}. Any of these may be what moved the figures."
    return [Warning(code="environment_differs", message=message)] if changes else []


def _unmatched(ours: dict[str, VariantResults], theirs: dict[str, VariantResults]) -> list[Warning]:
    def has(side: VariantResults | None, case: Any) -> bool:
        return bool(side and (side.trials(case) or side.samples.run.failure(side.variant, case)))

    warnings = []
    for name, side in ours.items():
        lone = [str(c) for c in side.samples.run.header.cases if has(side, c) and not has(theirs.get(name), c)]
        if lone:
            more = f"; and {len(lone) - _LISTED} more" if len(lone) > _LISTED else ""
            message = f"Only {side.label} has: {'; '.join(lone[:_LISTED])}{more}."
            warnings.append(Warning(code="unmatched_rows", message=message))
    return warnings
