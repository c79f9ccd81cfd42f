"""Which variant should I use? The answer of a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenpace.metrics.table import METRICS
from tokenpace.report.answers.tradeoffs import at, clear_phases, memory_and_outputs, speedup_of
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.settling import what_would_settle
from tokenpace.report.tables.ranked import contests, shown_speedups
from tokenpace.summary.schema import Comparison, Figures, Ranking, with_speedups
from tokenpace.summary.sentences import cases_text, crossovers, is_vague, listed, ratio, varying_sizes

_MOST_CROSSOVERS = 2


def answer(figures: Figures) -> Section:
    varying = varying_sizes(row["case"] for row in figures["rows"])
    speedups = shown_speedups(figures)
    section: Section = []
    for rankings in contests(figures):
        if contested := [ranking for ranking in rankings if len(ranking["order"]) > 1]:
            shown = [one for ranking in contested for one in speedups(ranking)]
            headline, *notes = _Contest(figures, contested, shown, varying).sentences()
            notes += _walkovers(rankings, varying)
            section += [Paragraph(headline, "title"), *([Paragraph(" ".join(notes))] if notes else [])]
    return section


def _walkovers(rankings: Sequence[Ranking], varying: set[str]) -> list[str]:
    alone = [ranking for ranking in rankings if len(ranking["order"]) == 1]
    return [
        f"Only {name} has a result at {cases_text((one['case'] for one in alone if one['order'] == [name]), varying)}."
        for name in dict.fromkeys(ranking["order"][0] for ranking in alone)
    ]


@dataclass(frozen=True)
class _Contest:
    """Variants that were ranked against each other, in one case or many."""

    figures: Figures
    rankings: list[Ranking]
    shown: list[Comparison]  # the speedups that the table has
    varying: set[str]

    def sentences(self) -> list[str]:
        """The headline, and then what else a reader needs in order to choose."""
        wins: dict[str, list[Ranking]] = {}
        for ranking in self.rankings:
            if not ranking["tied"]:
                wins.setdefault(ranking["order"][0], []).append(ranking)
        ties = [ranking for ranking in self.rankings if ranking["tied"]]
        if len(wins) > 1:
            places = (f"{name} is fastest at {self._cases(won)}" for name, won in wins.items())
            margins = [f"{name} is {lead}." for name, won in wins.items() if (lead := self._lead(name, won))]
            costs = [text for name in wins for text in self._costs(name, name)]
            opening = [f"Crossover{self._by}: {', but '.join(places)}.", *(margins + costs)[: 2 * _MOST_CROSSOVERS]]
            for name in wins:
                if missed := [ranking for ranking in self.rankings if name not in ranking["order"]]:
                    opening.append(f"{name} has no result at {self._cases(missed)}.")
        else:
            opening = [text for name, won in wins.items() for text in self._victory(name, won)]
        return [*opening, *(self._ties(ties, bool(wins)) if ties else []), *self._crossovers(list(wins))]

    @property
    def _by(self) -> str:
        """Name the metric, unless it is the speed of the whole work."""
        metrics = [METRICS[name] for name in dict.fromkeys(ranking["metric"] for ranking in self.rankings)]
        return f" by {metrics[0].label}" if len(metrics) == 1 and metrics[0].phase else ""

    def _cases(self, rankings: Sequence[Ranking]) -> str:
        return cases_text((ranking["case"] for ranking in rankings), self.varying)

    def _speedups(self, name: str, rankings: Sequence[Ranking]) -> list[Comparison]:
        cases = {str(ranking["case"]) for ranking in rankings}
        return [one for one in self.shown if one["variant"] == name and str(one["case"]) in cases]

    def _span(self, speedups: Sequence[Comparison], words: str) -> str:
        """One speedup, or the least and the greatest of several."""
        least, most = min(speedups, key=speedup_of), max(speedups, key=speedup_of)
        if least is most:
            return ratio(least["speedup"], words) + at([least], self.varying) * (len(self.rankings) > 1)
        ends = (
            ratio(least["speedup"], words),
            at([least], self.varying),
            ratio(most["speedup"]),
            at([most], self.varying),
        )
        return "from {}{} to {}{}".format(*ends)

    def _lead(self, name: str, rankings: Sequence[Ranking]) -> str:
        """How fast a variant is against the baseline in these cases. It is empty for the baseline itself."""
        own = [one for one in self._speedups(name, rankings) if not is_vague(one["speedup"])]
        own = [one for one in own if one["baseline"] == own[0]["baseline"]]
        return self._span(own, f"as fast as {own[0]['baseline']}") if own else ""

    def _victory(self, name: str, won: Sequence[Ranking]) -> list[str]:
        total = len(self.rankings)
        share = "" if total == 1 else " in every case" if len(won) == total else f" in {len(won):,} of {total:,} cases"
        opening = f"Fastest{self._by}{share}: {name}"
        if lead := self._lead(name, won):
            return [f"{opening}, {lead}.", *self._costs(name, "It")]
        is_baseline = any(one["baseline"] == name for one in self._comparisons())
        second = won[0]["order"][1]
        gaps = [one for ranking in won for one in ranking["against_best"] if one["variant"] == second]
        is_always_next = all(ranking["order"][1] == second for ranking in won)
        subject = f"The next, {second}," if is_always_next and len(won[0]["order"]) > 2 else second
        headline = f"{opening}{', the baseline' * is_baseline}. {subject} is {self._span(gaps, 'as fast')}."
        return [headline, *self._costs(second, second, ["faster"])]

    def _comparisons(self) -> list[Comparison]:
        """Every metric's comparisons, for the pairs that the table shows."""
        pairs = {(one["variant"], one["baseline"]) for one in self.shown}
        return [one for one in with_speedups(self.figures) if (one["variant"], one["baseline"]) in pairs]

    def _costs(self, name: str, subject: str, verdicts: Sequence[str] = ("slower",)) -> list[str]:
        """A variant's memory and outputs, and any phase that goes against the headline."""
        if not (own := [one for one in self._comparisons() if one["variant"] == name]):
            return []
        # A phase that only follows the whole in its case is no news.
        told = {(str(one["case"]), one["verdict"]) for one in self.shown if one["variant"] == name}
        news = [one for one in own if (str(one["case"]), one["verdict"]) not in told]
        rest = memory_and_outputs(self.figures, name, own[0]["baseline"])
        phases = listed(clear_phases(news, verdicts, self.varying))
        predicate = ", but ".join(filter(None, [rest, phases and f"has {phases}"]))
        return [f"{subject} {predicate}."] if predicate else []

    def _ties(self, ties: Sequence[Ranking], follows_a_winner: bool) -> list[str]:
        tied = {name for ranking in ties for name in (ranking["order"][0], *ranking["tied"])}
        names = [name for name in dict.fromkeys(name for ranking in ties for name in ranking["order"]) if name in tied]
        gaps = [one for ranking in ties for one in ranking["against_best"] if one["variant"] in ranking["tied"]]
        unclear = [one for one in gaps if one["verdict"] != "same"]
        place = f" at {self._cases(ties)}" if follows_a_winner else " in any case" if len(ties) > 1 else ""
        if gaps and not unclear:
            who = listed(names) if len(ties) == 1 or len(names) == 2 else "the leaders"
            state = f"{who} are the same speed, to within --margin"
        elif len(ties) == 1 or len(names) == 2:
            state = f"{listed(names[1:])} cannot be told apart from {names[0]}"
        else:
            state = f"the lead is shared among {listed(names)}"
        sentences = [f"No clear winner{self._by}{place}: {state}."]
        if not follows_a_winner:
            # The best of those that have a speedup, which the baseline has not.
            challenger = next((name for name in names if self._speedups(name, ties)), names[0])
            if lead := self._lead(challenger, ties):
                sentences += [f"{challenger} is {lead}.", *self._costs(challenger, "It", ["slower", "faster"])]
        return [*sentences, *([what_would_settle(unclear)] if unclear else [])]

    def _crossovers(self, winners: Sequence[str]) -> list[str]:
        """Variants that pass the baseline between cases, other than those of a crossover for first place."""
        told = winners if len(winners) > 1 else []
        return crossovers([one for one in self.shown if one["variant"] not in told])[:_MOST_CROSSOVERS]
