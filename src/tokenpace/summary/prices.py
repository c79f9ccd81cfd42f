"""What a million generated tokens cost, at the price that a variant was given."""

from collections.abc import Sequence
from dataclasses import replace
from math import log

from tokenpace.records import Case, Settings
from tokenpace.stats.speedups import Speedup
from tokenpace.summary.comparisons import Estimator
from tokenpace.summary.schema import CostRanking, CostRatio, MetricValue, Row
from tokenpace.summary.variant_results import VariantResults, why_not_comparable

METRIC = "dollars_per_million_tokens"
_SECONDS_AN_HOUR = 3600


def price_of(settings: Settings) -> float | None:
    """Dollars an hour."""
    price = settings.get("price")
    return price if isinstance(price, int | float) and price > 0 else None


def row_cost(row: Row) -> MetricValue:
    """The cost at a row's steady throughput or, if it has none, at that of its whole trials."""
    steady, price = row["metrics"].get("steady_tps"), price_of(row["settings"])
    speed = steady if steady and steady["value"] else row["metrics"]["output_tps"]

    def dollars(tokens_per_s: float | None) -> float | None:
        return price / _SECONDS_AN_HOUR / tokens_per_s * 1e6 if price and tokens_per_s else None

    return MetricValue(value=dollars(speed["value"]), low=dollars(speed["high"]), high=dollars(speed["low"]))


def cost_ranking(
    variants: Sequence[VariantResults], case: Case, estimate: Estimator, margin: float
) -> CostRanking | None:
    """Order variants by cost, or return None unless each has a price.

    It goes by the speedups and not by the rows' own costs, which are rougher.
    """
    prices = {one.label: price_of(one.loaded.settings) or 0 for one in variants}
    first = variants[0]

    def saving(variant: VariantResults, baseline: VariantResults) -> Speedup | None:
        """A variant's speedup in tokens for a dollar."""
        speedup = estimate(baseline, variant, case).get("output_tps")
        if not speedup or "output_tps" in why_not_comparable(baseline, variant, case):
            return None
        shift = log(prices[baseline.label] / prices[variant.label])
        return replace(speedup, overall=replace(speedup.overall, centre=speedup.overall.centre + shift))

    if len(variants) < 2 or not all(prices.values()):
        return None
    savings = {one.label: found.overall.centre for one in variants[1:] if (found := saving(one, first))}
    savings[first.label] = 0.0
    if len(savings) < len(variants):
        return None
    cheapest, *rest = sorted(variants, key=lambda one: -savings[one.label])
    gaps = {one.label: found for one in rest if (found := saving(cheapest, one))}
    return CostRanking(
        order=[one.label for one in (cheapest, *rest)],
        tied=[one.label for one in rest if one.label not in gaps or gaps[one.label].verdict(margin) != "faster"],
        against_cheapest=[CostRatio(variant=name, ratio=gap.overall.figure()) for name, gap in gaps.items()],
    )
