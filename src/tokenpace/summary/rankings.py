"""The variants of each case in order of speed, and which of them cannot be told from the fastest.

The fastest is picked after the fact, so each variant is compared with it directly. The truly fastest variant can lose
its place only through one of its own comparisons with the others. There are as many of those as there are with a
baseline, so the same share of the error rate keeps it first or tied in at least 95% of runs.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tokenpace.commands import COMMANDS
from tokenpace.records import Case, CommandName
from tokenpace.stats.intervals import Estimate
from tokenpace.stats.speedups import Speedup
from tokenpace.summary.comparisons import Estimator, VariantResults, comparison
from tokenpace.summary.prices import cost_ranking
from tokenpace.summary.schema import Ranking


def rankings(
    variants: Sequence[VariantResults], cases: Sequence[Case], estimate: Estimator, margin: float
) -> list[Ranking]:
    """Rank the variants in each case that any of them measured. The baseline comes first in `variants`."""
    if len(variants) < 2:
        return []
    entrants = ((case, [one for one in variants if one.was_measured(case)]) for case in cases)
    found = (_ranking(measured, case, estimate, margin) for case, measured in entrants if measured)
    return [one for one in found if one]


def _ranking(variants: Sequence[VariantResults], case: Case, estimate: Estimator, margin: float) -> Ranking | None:
    first, *others = variants

    @cache
    def over_first(variant: VariantResults) -> dict[str, Speedup]:
        return estimate(first, variant, case)

    shared = (
        name for name in _metrics(first.run.experiment.command, case) if all(name in over_first(one) for one in others)
    )
    if not (metric := next(shared, None)):
        return None
    best, *rest = sorted(variants, key=lambda one: 0 if one is first else -over_first(one)[metric].overall.centre)

    def over_best(variant: VariantResults) -> Speedup | None:
        if variant is first:
            return _inverse(over_first(best)[metric])
        return (over_first(variant) if best is first else estimate(best, variant, case)).get(metric)

    gaps = [comparison(best, one, case, metric, speedup, margin) for one in rest if (speedup := over_best(one))]
    beaten = {one["variant"] for one in gaps if one["verdict"] == "slower"}
    return Ranking(
        case=case.sizes(),
        metric=metric,
        order=[one.label for one in (best, *rest)],
        tied=[one.label for one in rest if one.label not in beaten],
        against_best=gaps,
        cost=cost_ranking(variants, case, estimate),
    )


def _metrics(command: CommandName, case: Case) -> list[str]:
    """The metrics to rank by. The first by which all the variants can be compared is taken."""
    if case.rate or case.speed:
        return ["ttft_ms", "output_tps"]  # Every server that keeps up with a rate has the same throughput.
    only_prefill = ["prefill_tps"] if case.generation_tokens == 1 and not COMMANDS[command].measures_a_server else []
    return [*only_prefill, COMMANDS[command].main_metric, "tokenize_mb_per_s"]


def _inverse(speedup: Speedup) -> Speedup:
    """The baseline's speedup over the variant."""

    def mirrored(estimate: Estimate) -> Estimate:
        return Estimate(-estimate.centre, estimate.reach and (estimate.reach[1], estimate.reach[0]))

    return replace(speedup, sampling=mirrored(speedup.sampling), overall=mirrored(speedup.overall))
