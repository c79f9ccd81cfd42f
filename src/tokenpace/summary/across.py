"""Several runs together: side by side, or the second judged against the first."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from tokenpace.errors import InputError
from tokenpace.metrics.comparable import comparable
from tokenpace.metrics.values import log_speeds
from tokenpace.records import Case, CommandName, Notice, Run, first_few, notice
from tokenpace.stats.multiplicity import shared_alpha
from tokenpace.stats.speedups import Speedup, unpaired
from tokenpace.summary import capacity
from tokenpace.summary.comparisons import Estimator, add_comparisons, add_refusals
from tokenpace.summary.gate import add_gate, has_gate, joined
from tokenpace.summary.names import named
from tokenpace.summary.rankings import rankings
from tokenpace.summary.schema import Analysis, Figures, MetricValue, Row
from tokenpace.summary.single import as_reported, describe, paired_speedups, step_notices, summarize
from tokenpace.summary.variant_results import VariantResults

# Facts of the environment that change by themselves, or are compared as a variant's settings.
_INCIDENTAL = ("date", "label", "commit", "load_average", "threads", "libraries", "cpu_cache_bytes")
_LISTED = 6


def overlay(runs: dict[str, Run], options: Mapping[str, Any], baseline: str | None = None) -> Analysis:
    """Put runs side by side under their labels, and rank together the variants that did the same work.

    Each run keeps its own comparisons, unless `baseline` names one variant or run to compare all the others with.
    `options` are the defaults of `tokenpace compare`. Local runs and load tests can be mixed. The summary is then
    that of a load test, whose main figures both have.
    """
    is_mixed = {run.experiment.command for run in runs.values()} == {"run", "load"}
    if not is_mixed:
        _require_one_command(runs)
    # With another baseline, a run's own comparisons are needed only for its gate.
    own = {label: summarize(run) for label, run in runs.items() if baseline is None or has_gate(run.experiment.options)}
    runs = {label: as_reported(run) for label, run in runs.items()}
    analysis = _merged(own if baseline is None else {label: describe(run) for label, run in runs.items()})
    if gates := {label: part.figures["gate"] for label, part in own.items() if "gate" in part.figures}:
        analysis.figures["gate"] = joined(gates)
    if is_mixed:
        analysis.figures["command"] = "load"
        _fill_missing_metrics(analysis.figures["rows"])
    chosen = None if baseline is None else _baseline_label(baseline, runs, analysis.figures)
    for group in _by_work(runs):
        variants = sorted(group, key=lambda one: one.label != chosen)
        _add_contest(analysis, variants, options, has_baseline=variants[0].label == chosen)
    if baseline is None:
        _refuse_unlike(analysis, runs, options["drift"])
    (first_label, first), *others = runs.items()
    for label, run in others:
        before, after = (_machine(one) | ({} if is_mixed else one.experiment.work) for one in (first, run))
        analysis.notices += _changes(first_label, label, before, after)
    return analysis


def _refuse_unlike(analysis: Analysis, runs: dict[str, Run], drift: float) -> None:
    """Say which runs did other work than the first in the same case, since a reader will compare them anyway."""
    baselines = ((run, run.experiment.names[0], label) for label, run in runs.items())
    first, *others = (VariantResults(run, name, label_of(label, name)) for run, name, label in baselines)
    experiment = first.run.experiment
    estimate = _estimator(experiment.command, experiment.cases, len(others), drift)
    for other in others:
        if other.run.experiment.command == experiment.command and not experiment.is_search:
            add_refusals(analysis, first, other, experiment.cases, estimate)


def _baseline_label(given: str, runs: dict[str, Run], figures: Figures) -> str:
    """Find the variant that a user means as the baseline. A run's label stands for that run's own."""
    return label_of(given, runs[given].experiment.names[0]) if given in runs else named(given, figures["variants"])


def _by_work(runs: dict[str, Run]) -> list[list[VariantResults]]:
    """Group the variants of the runs in which the same case means the same work."""
    groups: dict[str, list[VariantResults]] = {}
    for label, run in runs.items():
        group = groups.setdefault(repr([run.experiment.command, run.experiment.work]), [])
        group += [VariantResults(run, name, label_of(label, name)) for name in run.experiment.names]
    return list(groups.values())


def _add_contest(
    analysis: Analysis, variants: list[VariantResults], options: Mapping[str, Any], has_baseline: bool
) -> None:
    """Rank variants from several runs and, if the first is the baseline, compare the others with it."""
    first, *others = variants
    entrants = Counter(case for one in variants for case in one.run.experiment.cases)
    cases = [case for case, count in entrants.items() if count > 1]
    estimate = _estimator(first.run.experiment.command, cases, len(others), options["drift"])
    margin = max(one.run.experiment.options["margin"] for one in variants)
    analysis.figures["rankings"] += rankings(variants, cases, estimate, margin)
    if has_baseline:
        for other in others:
            add_comparisons(analysis, first, other, cases, estimate, margin)
        analysis.notices += step_notices(first, [one for one in others if one.run is first.run])


def _estimator(command: CommandName, cases: Sequence[Case], pairs: int, drift: float) -> Estimator:
    """Speedups that allow for drift between runs. Two variants of one run are still paired."""
    alpha = shared_alpha(command, Counter(case.generation_tokens for case in cases), pairs)

    @cache
    def estimate(baseline: VariantResults, variant: VariantResults, case: Case) -> dict[str, Speedup]:
        if baseline.run is variant.run:
            return paired_speedups(baseline, variant, case)
        found, both = {}, (baseline.trials(case), variant.trials(case))
        for metric in comparable(command, *both):
            first, second = (list(log_speeds(metric.name, trials).values()) for trials in both)
            if speedup := unpaired(first, second, alpha, drift):
                found[metric.name] = speedup
        return found

    return estimate


def compare(runs: dict[str, Run], options: Mapping[str, Any]) -> Analysis:
    """Judge the second of two runs against the first, with the options of `tokenpace compare`."""
    _require_one_command(runs)
    runs = {label: as_reported(run) for label, run in runs.items()}
    analysis = _merged({label: describe(run) for label, run in runs.items()})
    old, new = (
        {name: VariantResults(run, name, label_of(label, name)) for name in run.experiment.names}
        for label, run in runs.items()
    )
    if len(old) == len(new) == 1:  # two files of one variant each always match
        new = dict(zip(old, new.values(), strict=True))
    matched = [(results, new[name]) for name, results in old.items() if name in new]
    before, after = (run.experiment for run in runs.values())
    if before.is_search or after.is_search:
        _compare_capacities(analysis, matched, options)
        return analysis
    cases = [case for case in before.cases if case in after.case_numbers]
    estimate = _estimator(before.command, cases, len(matched), options["drift"])
    for baseline, variant in matched:
        add_comparisons(analysis, baseline, variant, cases, estimate, options["margin"])
        analysis.figures["rankings"] += rankings([baseline, variant], cases, estimate, options["margin"])
        analysis.notices += _changes(baseline.label, variant.label, _setup(baseline), _setup(variant))
    analysis.notices += _unmatched(old, new) + _unmatched(new, old)
    add_gate(analysis.figures, [(results, new.get(name)) for name, results in old.items()], options)
    return analysis


def _compare_capacities(
    analysis: Analysis, matched: list[tuple[VariantResults, VariantResults]], options: Mapping[str, Any]
) -> None:
    """Compare the loads that two runs held. A search tries levels of its own, so rows cannot be matched."""
    if options["fail_if_slower"] is not None or options["fail_if_memory_grows"] is not None:
        raise InputError("a gate compares runs at the same load, and --find gives each its own")
    for baseline, variant in matched:
        labels = (baseline.label, variant.label)
        levels = [one for one in analysis.figures["service_levels"] if one["variant"] in labels]
        if len({repr([one["limits"], one["target"]]) for one in levels}) > 1:
            raise InputError("these runs have different SLOs, so the loads that they hold cannot be compared")
        capacity.add_ratios(levels, baseline, variant)
        analysis.notices += _changes(baseline.label, variant.label, _setup(baseline), _setup(variant))


def _require_one_command(runs: dict[str, Run]) -> None:
    if len({run.experiment.command for run in runs.values()}) > 1:
        kinds = ", ".join(f"{label} is from `{run.experiment.command}`" for label, run in runs.items())
        raise InputError(f"these files measure different things: {kinds}")


def _fill_missing_metrics(rows: list[Row]) -> None:
    """Give every row the same metrics, with no value for those that its command does not report."""
    names = dict.fromkeys(name for row in rows for name in row["metrics"])
    for row in rows:
        row["metrics"] = {name: MetricValue(value=None, low=None, high=None) for name in names} | row["metrics"]


def label_of(file: str, variant: str) -> str:
    """A variant's name among several runs. A run on its own has no label, and its variants keep their names."""
    if not file:
        return variant
    return file if variant == "default" else f"{file}: {variant}"


def _merged(parts: dict[str, Analysis]) -> Analysis:
    """Join several runs' analyses, with each variant's name prefixed by its run's label."""

    def gathered(key: str, *names: str) -> list[Any]:
        lists: Iterable[tuple[str, Any]] = ((label, dict(part.figures).get(key, [])) for label, part in parts.items())
        return [
            item | {name: label_of(label, item[name]) for name in names} for label, items in lists for item in items
        ]

    first = next(iter(parts.values())).figures
    figures = Figures(
        format=first["format"],
        command=first["command"],
        environment=first["environment"],
        variants=gathered("variants", "name"),
        rows=gathered("rows", "variant"),
        comparisons=gathered("comparisons", "baseline", "variant"),
        rankings=[],
        findings=gathered("findings", "baseline", "variant"),
        service_levels=gathered("service_levels", "variant"),
        warnings=[],
    )
    if quality := gathered("quality", "baseline", "variant"):
        figures["quality"] = quality
    if "profile" in first:
        figures["profile"] = gathered("profile", "variant")
        figures["profile_phases"] = gathered("profile_phases", "variant")
        figures["profile_differences"] = gathered("profile_differences", "baseline", "variant")
    levels = ((label, level) for label, part in parts.items() for level in part.figures["service_levels"])
    for merged, (label, level) in zip(figures["service_levels"], levels, strict=True):
        merged["baseline"] = level["baseline"] and label_of(label, level["baseline"])
    notices = [
        replace(one, variant=label_of(label, one.variant or "default"))
        for label, part in parts.items()
        for one in part.notices
    ]
    return Analysis(figures, notices)


def _machine(run: Run) -> dict[str, Any]:
    return {key: value for key, value in run.environment.items() if key not in _INCIDENTAL}


def _setup(results: VariantResults) -> dict[str, Any]:
    """All that could explain a difference between one variant's figures in two runs."""
    run, loaded = results.run, results.loaded
    software = loaded.settings | {f"{name} version": version for name, version in loaded.libraries.items()}
    software.pop("price", None)  # It has no bearing on speed.
    return _machine(run) | software | run.experiment.work


def _changes(old: str, new: str, before: dict[str, Any], after: dict[str, Any]) -> list[Notice]:
    changes = {key: [before.get(key), after.get(key)] for key in before | after if before.get(key) != after.get(key)}
    return [notice("environment_differs", old=old, new=new, changes=changes)] if changes else []


def _unmatched(ours: dict[str, VariantResults], theirs: dict[str, VariantResults]) -> list[Notice]:
    """Name the rows that one run has and the other lacks."""

    def has(results: VariantResults | None, case: Case) -> bool:
        return bool(results and (results.trials(case) or results.run.failure(results.variant, case)))

    notices = []
    for name, results in ours.items():
        cases = results.run.experiment.cases
        if lone := [str(case) for case in cases if has(results, case) and not has(theirs.get(name), case)]:
            notices.append(notice("unmatched_rows", owner=results.label, **first_few(lone, _LISTED)))
    return notices
