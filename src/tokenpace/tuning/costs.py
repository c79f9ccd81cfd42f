"""A tune's budget: what is left of it, and what each kind of move is expected to take."""

from collections.abc import Sequence
from statistics import median

from tokenpace.records import Settings
from tokenpace.records.tuning import Task
from tokenpace.tuning.final import TRIALS_FOR_A_ROW
from tokenpace.tuning.standings import Standings

_CLOSING_SECONDS = 3  # for starting Python, stopping the workers and writing the report
_MOST_FOR_THE_FINAL = 0.45  # of the budget
_ASSUMED_COMPILING_SECONDS = 60
_MORE_THAN_LAST_TIME = 1.5
_LEAST_FINAL_TRIALS = 5
_AMPLE_FINAL_TRIALS = 12
_FINAL_RESTARTS = 4
_SHARE_IN_TRIALS = 0.75  # of a final's time; the rest goes on warming up


def may_compile(settings: Settings) -> bool:
    """Whether a candidate's first runs may be slow for compiling. A user's own script can ask for that too."""
    return bool(settings.get("compile")) or "setup" in settings


class Costs:
    """Estimates, in seconds of wall time, from what the tune has taken so far."""

    def __init__(self, standings: Standings) -> None:
        self._standings = standings
        self._run = run = standings.run
        assert run.budget.budget
        self.budget = run.budget.budget
        self.left = self.budget - min(_CLOSING_SECONDS, self.budget / 20) - sum(one.seconds for one in run.race.spent)

    def trials(self, names: Sequence[str]) -> float:
        """One trial of each of these candidates."""
        return sum(self._standings.screened[name].cost_s + self._run.experiment.options["delay"] for name in names)

    def restart(self, names: Sequence[str]) -> float:
        """Starting these candidates' workers anew, and warming them up."""
        return sum(map(self._restart, names))

    def _restart(self, name: str) -> float:
        run, trial = self._run, self._standings.screened[name]
        compiling = [one.seconds for one in run.compilations if one.variant == name]
        prefill = max(trial.traces[0].ticks[:1], default=0) - trial.traces[0].start
        warm_up = prefill if self.warms_up_briefly(name) else trial.cost_s
        return min(start.seconds or 0 for start in run.starts[name]) + sum(compiling[-1:]) + max(0, warm_up)

    def warms_up_briefly(self, name: str) -> bool:
        """Whether a few tokens are warm-up enough. Compiled code and a GPU's kernels are made for each shape."""
        has_compiled = any(one.variant == name for one in self._run.compilations)
        return self._run.loaded[name].pausing == "fair" and not has_compiled

    def screening(self, name: str) -> float:
        baseline = self._standings.baseline
        usual = median(self._of_others("screening") or [self.restart([baseline]) + self.trials([baseline])])
        compiling = max((one.seconds for one in self._run.compilations), default=_ASSUMED_COMPILING_SECONDS)
        expected = usual + compiling * bool(self._standings.settings(name).get("compile"))
        return max(expected, _MORE_THAN_LAST_TIME * self.spent_on("screening", name))  # That one was cut short.

    def scoring(self) -> float:
        """Scoring one more candidate. The baseline's time is an upper bound, as it also writes the text."""
        return median(self._of_others("scoring") or [self.spent_on("scoring", self._standings.baseline)])

    def spent_on(self, task: Task, name: str) -> float:
        """The longest that this task has taken for a candidate."""
        own = (one for one in self._run.race.spent if (one.task, one.variants) == (task, [name]))
        return max((one.seconds for one in own), default=0)

    def _of_others(self, task: Task) -> list[float]:
        """What this task has taken, apart from the baseline's, which also paid for imports and downloads."""
        baseline = [self._standings.baseline]
        return [one.seconds for one in self._run.race.spent if one.task == task and one.variants != baseline]

    def after_the_race(self) -> float:
        """What the race must leave, to score its winner and for the final."""
        standings = self._standings
        if not (challenger := standings.challenger(standings.ranked)):
            return self.shortest_final([standings.baseline])
        pair = [standings.baseline, challenger]
        final = self._final_trials(pair) + self.trials(pair) + _FINAL_RESTARTS * self.restart(pair)
        return min(final, _MOST_FOR_THE_FINAL * self.budget) + self.scoring() * standings.awaits_score(challenger)

    def shortest_final(self, names: Sequence[str]) -> float:
        """A final that has just enough trials for an interval."""
        return self.restart(names) + TRIALS_FOR_A_ROW * self.trials(names)

    def final_seconds(self, names: list[str]) -> float:
        """The time for a final's trials, with any that it has had."""
        run = self._run
        goes_on = run.race.final and run.race.final.variants == names
        had = sum(trial.cost_s for trial in run.all_trials(names, self._standings.case)) if goes_on else 0
        wanted = max(self._final_trials(names), run.budget.max_time, _AMPLE_FINAL_TRIALS * self.trials(names))
        return min(wanted, had + _SHARE_IN_TRIALS * max(0, self.left))

    def _final_trials(self, names: Sequence[str]) -> float:
        budget = self._run.budget
        if budget.num_trials:
            return 2 * budget.num_trials * self.trials(names)  # There may be as many sliced trials as whole ones.
        return max(min(budget.max_time, self.budget / 4), _LEAST_FINAL_TRIALS * self.trials(names))
