"""The answer of a tune: the best candidate, its speedup from fresh trials, and why each of the others lost."""

from collections import Counter
from math import exp, log

from tokenpace.errors import InputError
from tokenpace.records import Run, Variant
from tokenpace.stats.intervals import Figure
from tokenpace.summary import rows
from tokenpace.summary.names import named
from tokenpace.summary.quality import add_quality
from tokenpace.summary.schema import Analysis, Comparison, Figures, not_comparable, with_speedups
from tokenpace.summary.schema.tuning import STOPPED_FIRST, Candidate, Outcome, Tuning
from tokenpace.summary.single import AnalysisHooks, compare_variants, describe
from tokenpace.tuning import final, recipes
from tokenpace.tuning.standings import Standings

_ORDER: dict[Outcome, int] = {"best": 0, "close": 1, "slower": 1, "unfinished": 1, "untried": 3}
_CLOSE = log(1.1)  # A candidate whose figure is further than this from the best's is not called close.


def _summarize(run: Run, baseline: str | None) -> Analysis:
    """Summarize the final like any comparison, and add the race. So rows and speedups are of fresh trials."""
    variants = [rows.variant_info(run, variant) for variant in run.experiment.variants]
    if baseline is not None and named(baseline, variants) != run.experiment.names[0]:
        raise InputError(f"a tune measures its winner against one baseline alone, here {run.experiment.names[0]}")
    comparison = final.as_comparison(run)
    analysis = compare_variants(describe(comparison), comparison, run.experiment.names[0])
    figures = analysis.figures
    figures["variants"], figures["rankings"] = variants, []
    figures.pop("gate", None)  # --max-kl was a constraint on the race.
    add_quality(Analysis(figures, []), final.narrowed(run, [run.experiment.names[0], *run.scores]))
    figures["tuning"] = _Result(Standings(run), figures).tuning()
    return analysis


class _Result:
    """Reads a tune's answer from the race's standings and the final's figures."""

    def __init__(self, standings: Standings, figures: Figures) -> None:
        self._standings, self._run, self._baseline = standings, standings.run, standings.baseline
        finalists = self._run.race.final.variants if self._run.race.final else []
        self._finalist = next((name for name in finalists[1:] if name not in standings.bars), None)
        fresh = (one for one in with_speedups(figures) if one["metric"] == standings.goal and self._finalist)
        self._fresh: Comparison | None = next(fresh, None)
        refusals = (one["reason"] for one in not_comparable(figures) if one["metric"] == standings.goal)
        self._refusal = next(refusals, None)
        has_tried_another = bool((standings.screened.keys() | standings.bars.keys()) - {self._baseline})
        self._is_decided = bool(finalists) and has_tried_another and not standings.has_no_reference
        self._best = self._choose() if self._is_decided else None

    def _choose(self) -> str | None:
        """Pick the best. The finalist has to show that it is faster, unless the baseline is past a limit."""
        if self._baseline in self._standings.bars or (self._fresh and self._fresh["verdict"] == "faster"):
            return self._finalist
        return self._baseline

    def tuning(self) -> Tuning:
        run, standings, best, fresh = self._run, self._standings, self._best, self._fresh
        recipe = recipes.recipe(run, best) if best else None
        trials = Counter(trial.variant for trial in run.race.trials)
        candidates = [self._candidate(variant, trials[variant.name]) for variant in run.experiment.variants]
        return Tuning(
            goal=standings.goal,
            max_kl=standings.max_kl,
            max_memory_bytes=standings.max_memory,
            budget_s=run.budget.budget or 0,
            spent_s=sum(one.seconds for one in run.race.spent),
            scoring_s=sum(one.seconds for one in run.race.spent if one.task == "scoring"),
            baseline=self._baseline,
            finalist=self._finalist,
            best=best,
            settings=run.loaded[best].settings if best else None,
            speedup=fresh["speedup"] if fresh and best == self._finalist else None,
            verdict=fresh["verdict"] if fresh else "unclear" if self._finalist else None,
            recipe=recipe.text if recipe else None,
            recipe_language=recipe.language if recipe else None,
            recipe_notes=recipe.notes if recipe else [],
            candidates=sorted(candidates, key=self._place),
            left_out=run.experiment.options["left_out"],
        )

    def _place(self, candidate: Candidate) -> tuple[int, bool, float]:
        """The best, then those within the limits, those ruled out, and the untried, each from the fastest down."""
        speedup = (candidate["speedup"] and candidate["speedup"]["value"]) or 0
        return _ORDER.get(candidate["outcome"], 2), candidate["name"] != self._finalist, -speedup

    def _candidate(self, variant: Variant, trials: int) -> Candidate:
        name, standings = variant.name, self._standings
        outcome, reason = self._outcome(name)
        score, loaded = standings.quality(name), standings.run.loaded.get(name)
        return Candidate(
            name=name,
            settings=variant.settings,
            outcome=outcome,
            reason=reason,
            held_back_by=self._held_back_by(name) if outcome == "untried" else None,
            speedup=self._speedup(name),
            fresh=name == self._finalist and bool(self._fresh),
            peak_memory_bytes=standings.memory(name),
            memory_kind=loaded.memory_kind if loaded else None,
            kl=score.kl if score else None,
            race_trials=trials,
        )

    def _speedup(self, name: str) -> Figure | None:
        """A candidate's speedup over the baseline. The finalist's is fresh, or else unknown.

        The race compared the others most closely with the finalist, so they are placed by their distance from it.
        Its luck in the race then raises nobody's figure.
        """
        speeds, fresh = self._standings.speeds, self._fresh and self._fresh["speedup"]
        if name == self._finalist:
            return fresh or None
        if not {name, self._baseline} <= speeds.places.keys() or self._standings.bars.get(name) == "incomparable":
            return None
        if fresh and fresh["value"] and self._finalist and name != self._baseline:
            return Figure(value=fresh["value"] * exp(speeds.of(name) - speeds.of(self._finalist)), low=None, high=None)
        return Figure(value=exp(speeds.of(name) - speeds.of(self._baseline)), low=None, high=None)

    def _outcome(self, name: str) -> tuple[Outcome, str | None]:
        standings = self._standings
        if name == self._best:
            return "best", None
        if name == self._baseline and standings.has_no_reference and not self._run.failure(name, standings.case):
            return "unscored", f"no quality score, as {standings.scores[name]}"
        if bar := standings.bars.get(name):
            return bar, self._why_barred(name)
        if name not in standings.screened:
            if parent := self._held_back_by(name):
                return "untried", f"it builds on {parent}, which lost"
            is_out_of_time = self._run.finished and not standings.has_no_reference
            return "untried", "the budget ran out" if is_out_of_time else STOPPED_FIRST
        if not self._best:
            return ("unscored", "no time to score it") if self._is_decided else ("unfinished", "the race did not end")
        if name == self._finalist and self._refusal:
            return "incomparable", self._refusal
        if name == self._finalist:
            verdict = self._fresh["verdict"] if self._fresh else "unclear"
            words = {"same": "as fast as the baseline", "unclear": "not shown to beat the baseline"}
            return ("close", words[verdict]) if verdict in words else ("slower", "slower, measured afresh")
        if name == self._baseline or not standings.may_beat(name, self._best):
            return "slower", "slower"
        leader = self._finalist or self._best
        if standings.awaits_score(name) and standings.speeds.of(name) > standings.speeds.of(leader):
            return "unscored", "no time to score it"
        if not standings.may_beat(leader, name):
            return "unfinished", "no time for a final"
        return "close", self._why_undecided(name, self._best)

    def _why_undecided(self, name: str, best: str) -> str:
        """Say why a candidate was not told from the best. With few trials, even a wide gap can be noise."""
        gap, _ = self._standings.speeds.lead(name, best)
        if best == self._baseline and (speedup := self._speedup(name)) and speedup["value"]:
            gap = log(speedup["value"])  # The reason has to agree with the figure beside it.
        if abs(gap) <= _CLOSE:
            return "too close to call"
        return f"looked {'slower' if gap < 0 else 'faster'}; too few trials"

    def _held_back_by(self, name: str) -> str | None:
        """The candidate that lost, among those that this one builds on, however indirectly."""
        standings = self._standings
        parent = standings.held_back_by(name)
        if not parent or parent in standings.screened or parent in standings.bars:
            return parent
        return self._held_back_by(parent)

    def _why_barred(self, name: str) -> str:
        standings = self._standings
        if failure := self._run.failure(name, standings.case):
            return failure.message
        match standings.bars[name]:
            case "memory" if name not in standings.screened:
                return "its weights alone are over --max-memory"
            case "memory":
                return "over --max-memory" if standings.memory(name) else "its memory cannot be read"
            case "quality":
                return "over --max-kl"
            case "unscored":
                return f"no quality score, as {standings.scores[name]}"
        return f"its {standings.goal} cannot be compared with the baseline's"


HOOKS = AnalysisHooks(_summarize, reported=final.as_comparison)
