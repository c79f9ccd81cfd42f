"""What does a million tokens cost, and which variant is the cheapest?"""

from collections.abc import Sequence

from tokenpace.report.answers.speed import having, measured_rows, value, where
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.numbers import dollars, number, ratio
from tokenpace.summary.capacity import is_at_highest
from tokenpace.summary.prices import METRIC, price_of
from tokenpace.summary.schema import Figures, Ranking, Row
from tokenpace.summary.sentences import cases_text, listed, varying_sizes

_MOST_NAMED = 3


def answer(figures: Figures) -> Section:
    """The cost at the highest level that met the SLO or, without one, the lowest cost. Then the energy."""
    rows = measured_rows(figures)
    if not (priced := having(METRIC, rows)):
        cost = ""
    elif figures["service_levels"]:
        cost = _within_the_slo(figures, priced)
    elif ranking := _ranking_of(priced[0], figures):
        cost = _cheapest(ranking, priced, figures)
    elif len({row["variant"] for row in priced}) > 1:
        ends = (f"{dollars(value(row, METRIC))}{where(row, rows)}" for row in (priced[0], priced[-1]))
        cost = f"A million generated tokens cost from about {' to '.join(ends)}."
    else:
        least = "least" + where(priced[0], figures["rows"]) + ": " if len(priced) > 1 else ""
        cost = f"A million generated tokens cost {least}{_cost(priced[0])}."
    text = " ".join(filter(None, [cost, _energy(having("joules_per_token", rows), figures["rows"])]))
    return [Paragraph(text)] if text else []


def _cost(row: Row, is_rough: bool = False) -> str:
    return f"{'about ' * is_rough}{dollars(value(row, METRIC))}, at {dollars(price_of(row['settings']) or 0)} an hour"


def _within_the_slo(figures: Figures, priced: Sequence[Row]) -> str:
    best = [row for row in priced if any(is_at_highest(row, level) for level in figures["service_levels"])]
    costs = "; ".join(f"{_cost(row)}{',' * bool(place)}{place}" for row in best for place in [where(row, best)])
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
    million = f"A million generated tokens cost {_cost(row, is_rough=True)}."
    if len({price_of(one["settings"]) for one in priced}) == 1:  # The fastest is then the cheapest.
        return f"With {name}{place}, {million[0].lower()}{million[1:]}"
    if cost["tied"]:
        told = [f"The cheapest{place} are {listed([name, *cost['tied']])}, which were not told apart.", million]
    else:
        others = cost["against_cheapest"][:_MOST_NAMED]
        gaps = listed(f"{other['variant']} costs {ratio(other['ratio'], 'as much')}" for other in others)
        told = [f"Cheapest{place}: {name}.", million, f"{gaps}."]
    costs = ((one["cost"], one["case"]) for one in figures["rankings"] if name in one["order"])
    clear = [(one["order"][0], case) for one, case in costs if one and not one["tied"]]
    for other in dict.fromkeys(winner for winner, _ in clear if winner != name):
        told.append(f"{other} is the cheapest at {cases_text((case for one, case in clear if one == other), varying)}.")
    return " ".join(told)


def _energy(measured: Sequence[Row], rows: Sequence[Row]) -> str:
    if not measured:
        return ""
    ends = [measured[0], *measured[1:][-1:]]
    amounts = " to ".join(f"{number(value(row, 'joules_per_token'))} J{where(row, rows)}" for row in ends)
    power = f", at {number(value(measured[0], 'power_w'))} W" if len(measured) == 1 else ""
    covers = " or ".join(dict.fromkeys(str(row["energy"]["covers"]) for row in measured))
    return f"A generated token takes {'from ' * (len(ends) > 1)}{amounts}{power}. That is for {covers}."
