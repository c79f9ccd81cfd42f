"""What does a million tokens cost, and which variant is the cheapest?

Each amount has the digits of its cell in the table, and no more.
"""

from collections.abc import Sequence

from tokenpace.report.answers.speed import having, measured_rows, not_told_apart, value, where
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.numbers import dollars, number, rough
from tokenpace.report.tables import ranked
from tokenpace.summary.capacity import is_at_highest
from tokenpace.summary.prices import METRIC, price_of
from tokenpace.summary.schema import Figures, Ranking, Row
from tokenpace.summary.sentences import cases_text, listed, ratio, upper_first, varying_sizes

_MOST_NAMED = 3


def answer(figures: Figures) -> Section:
    """The cost at the highest level that met the SLO or, without one, the lowest cost. Then the energy."""
    text = " ".join(filter(None, [_costs(figures), _energy(figures)]))
    return [Paragraph(text)] if text else []


def of_row(row: Row, is_rough: bool) -> str:
    """A row's cost with the price that it rests on, as in "about $32, at $2.50 an hour"."""
    return f"{_amount(value(row, METRIC), is_rough, '$')}, at {dollars(price_of(row['settings']) or 0)} an hour"


def _amount(figure: float, is_rough: bool, currency: str = "") -> str:
    return rough(figure).replace("~", f"about {currency}") if is_rough else currency + number(figure)


def _costs(figures: Figures) -> str:
    rows = measured_rows(figures)
    if not (priced := having(METRIC, rows)):
        return ""
    if figures["service_levels"]:
        return _within_the_slo(figures, priced)
    if ranking := _ranking_of(priced[0], figures):
        return _cheapest(ranking, priced, figures)
    if len({row["variant"] for row in priced}) > 1:
        ends = (
            _amount(value(row, METRIC), ranked.is_rough(row, figures), "$") + where(row, rows)
            for row in (priced[0], priced[-1])
        )
        return f"A million generated tokens cost from {' to '.join(ends)}."
    least = f"least{where(priced[0], figures['rows'])}: " if len(priced) > 1 else ""
    close = not_told_apart(priced[0], rows, lambda row: row["metrics"][METRIC], "cost")
    amount = of_row(priced[0], ranked.is_rough(priced[0], figures))
    return f"A million generated tokens cost {least}{amount}. {close}".strip()


def _within_the_slo(figures: Figures, priced: Sequence[Row]) -> str:
    best = [row for row in priced if any(is_at_highest(row, level) for level in figures["service_levels"])]
    costs = "; ".join(
        ",".join(filter(None, [of_row(row, ranked.is_rough(row, figures)), where(row, best)])) for row in best
    )
    return f"At the highest level within the SLO, a million generated tokens cost {costs}." if best else ""


def _ranking_of(row: Row, figures: Figures) -> Ranking | None:
    own = (one for one in figures["rankings"] if one["case"] == row["case"] and row["variant"] in one["order"])
    return next((one for one in own if one["cost"]), None)


def _cheapest(ranking: Ranking, priced: Sequence[Row], figures: Figures) -> str:
    """Name the cheapest variant in the cheapest case, and any case in which another is clearly the cheapest."""
    cost = ranking["cost"]
    assert cost
    name, varying = cost["order"][0], varying_sizes(row["case"] for row in figures["rows"])
    row = next(row for row in priced if (row["variant"], row["case"]) == (name, ranking["case"]))
    place = f" at {cases_text([row['case']], varying)}" if varying else ""
    million = f"a million generated tokens cost {of_row(row, ranked.is_rough(row, figures))}."
    if len({price_of(one["settings"]) for one in priced}) == 1:  # The fastest is then the cheapest.
        return f"With {name}{place}, {million}"
    if cost["tied"]:
        told = [
            f"The cheapest{place} are {listed([name, *cost['tied']])}, which were not told apart.",
            upper_first(million),
        ]
    else:
        others = cost["against_cheapest"][:_MOST_NAMED]
        gaps = listed(f"{other['variant']} costs {ratio(other['ratio'], 'as much')}" for other in others)
        told = [f"Cheapest{place}: {name}.", upper_first(million), f"{gaps}."]
    costs = ((one["cost"], one["case"]) for one in figures["rankings"] if name in one["order"])
    clear = [(one["order"][0], case) for one, case in costs if one and not one["tied"]]
    for other in dict.fromkeys(winner for winner, _ in clear if winner != name):
        told.append(f"{other} is the cheapest at {cases_text((case for one, case in clear if one == other), varying)}.")
    return " ".join(told)


def _energy(figures: Figures) -> str:
    if not (measured := having("joules_per_token", measured_rows(figures))):
        return ""

    def amount(row: Row, metric: str) -> str:
        return _amount(value(row, metric), ranked.is_rough(row, figures))

    ends = [measured[0], measured[-1]] if len(measured) > 1 else measured
    amounts = " to ".join(f"{amount(row, 'joules_per_token')} J{where(row, figures['rows'])}" for row in ends)
    power = f", at {amount(measured[0], 'power_w')} W" if len(measured) == 1 else ""
    covers = " or ".join(dict.fromkeys(str(row["energy"]["covers"]) for row in measured))
    return f"A generated token takes {'from ' * (len(ends) > 1)}{amounts}{power}. That is for {covers}."
