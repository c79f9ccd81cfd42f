"""The highest load at which each variant met the SLO."""

from collections.abc import Sequence
from typing import Any

from tokenpace.metrics.deviations import unequal_amounts
from tokenpace.metrics.slo import INCONCLUSIVE, Judgement, Slo, judge
from tokenpace.metrics.table import WHOLE_REQUESTS
from tokenpace.policies.search import Search, bracket
from tokenpace.records import Case, Run
from tokenpace.stats.intervals import Figure
from tokenpace.summary import prices
from tokenpace.summary.deviations import difference_text
from tokenpace.summary.schema import Figures, Row
from tokenpace.summary.schema.traffic import SearchResult, ServiceLevel
from tokenpace.summary.variant_results import VariantResults, other_traffic


def service_levels(run: Run, rows: Sequence[Row]) -> list[ServiceLevel]:
    """Return an entry for each variant and size of request, from a sweep's levels or a search's probes."""
    if not (slo := Slo.of(run.experiment)):
        return []
    sweeps: dict[tuple[str, Case], list[Case]] = {}
    for case in run.header.experiment.cases:
        sweeps.setdefault((case.level_kind, case.at_level(None)), []).append(case)
    found = []
    for cases in sweeps.values():
        found += [level for name in run.experiment.names if (level := _service_level(run, slo, name, cases))]
    for level in found:
        costs = (row["metrics"][prices.METRIC] for row in rows if is_at_highest(row, level))
        level["dollars_per_million_tokens"] = next((cost for cost in costs if cost["value"]), None)
    return found


def is_at_highest(row: Row, level: ServiceLevel) -> bool:
    """Whether this is the row of the highest level that met the SLO."""
    return row["variant"] == level["variant"] and row["case"] == level["case"] | {level["kind"]: level["highest"]}


def unmeasured_rows(figures: Figures) -> list[Row]:
    """The rows that failed, other than a search's probes above its answer. Those found what they were sent for."""
    searched = ((level, level["search"]) for level in figures["service_levels"] if level["highest"])
    answers = [level for level, search in searched if search and search["stopped_by"] not in ("outage", "lost_client")]

    def is_above(row: Row, level: ServiceLevel) -> bool:
        kind, case = level["kind"], row["case"]
        is_own = row["variant"] == level["variant"] and case == level["case"] | {kind: case.get(kind)}
        return is_own and case[kind] > level["highest"]

    return [row for row in figures["rows"] if row["status"] != "ok" and not any(is_above(row, one) for one in answers)]


def add_ratios(levels: list[ServiceLevel], baseline: VariantResults, variant: VariantResults) -> None:
    """Say how much a variant holds against the baseline or, if the two did different work, why that is unknown."""
    own = {(level["kind"], str(level["case"])): level for level in levels if level["variant"] == baseline.label}
    for level in levels:
        if level["variant"] != variant.label or not (other := own.get((level["kind"], str(level["case"])))):
            continue
        level["baseline"] = baseline.label
        if level["highest"] and other["highest"]:
            works = baseline.work(_highest_case(other)), variant.work(_highest_case(level))
            unequal = unequal_amounts(*works, WHOLE_REQUESTS)
            level["reason"] = other_traffic(baseline, variant) or (
                difference_text(unequal, *works) if unequal else None
            )
        level["ratio"] = None if level["reason"] else _ratio(level, other)


def _highest_case(level: ServiceLevel) -> Case:
    sizes: dict[str, Any] = level["case"] | {level["kind"]: level["highest"]}
    return Case(**sizes)


def _service_level(run: Run, slo: Slo, variant: str, cases: list[Case]) -> ServiceLevel | None:
    first = cases[0]
    search = Search(run, variant, first) if run.experiment.is_search else None
    if search:
        probes = search.probes()
        met, missed = bracket(probes)
    else:
        probes = {case.level: found for case in cases if (found := judge(run, variant, case))}
        met = max((level for level, probe in probes.items() if probe.is_met), default=None)
        missed = min((level for level in probes if level > (met or 0)), default=None)
    if not probes:
        return None
    return ServiceLevel(
        variant=variant,
        case={key: size for key, size in first.sizes().items() if key != first.level_kind},
        kind=first.level_kind,
        target=slo.target,
        highest=met,
        requests=probes[met].requests if met else None,
        limits=slo.limits,
        confirmed=bool(met and probes[met].is_confirmed),
        requests_needed=slo.requests_needed(),
        lowest_failing=missed,
        limited_by=probes[missed].limited_by if missed else None,
        baseline=None,
        ratio=None,
        reason=None,
        search=_search_result(search, probes) if search else None,
        dollars_per_million_tokens=None,
    )


def _search_result(search: Search, probes: dict[float, Judgement]) -> SearchResult:
    return SearchResult(
        probes=len(probes),
        seconds=search.seconds,
        max_level=search.max_level,
        max_seconds=search.max_seconds,
        stopped_by=search.shortfall(),
        finished=search.next_level() is None and not search.was_cut_short,
    )


def _ratio(level: ServiceLevel, baseline: ServiceLevel) -> Figure | None:
    if not (level["highest"] and baseline["highest"]):
        return None
    own_most, baseline_most = _most(level), _most(baseline)
    return Figure(
        value=level["highest"] / baseline["highest"],
        low=level["highest"] / baseline_most if baseline_most else None,
        high=own_most / baseline["highest"] if own_most else None,
    )


def _most(level: ServiceLevel) -> float | None:
    """The most that a variant may hold, or None if it was never seen to fail."""
    missed = None if level["limited_by"] in INCONCLUSIVE else level["lowest_failing"]
    return missed - 1 if missed and level["kind"] == "concurrency" else missed
