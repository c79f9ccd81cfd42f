"""Which trial comes next, and what follows a failure."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tokenpace.errors import InputError, MeasureError
from tokenpace.plan.options import Plan
from tokenpace.records import Case, Failure, Notice
from tokenpace.redaction import Redactor
from tokenpace.results.writing import ResultsFile
from tokenpace.runner.crew import Crew
from tokenpace.runner.display import Display
from tokenpace.runner.order import balanced
from tokenpace.runner.rounds import Round, Rounds
from tokenpace.runner.trials import Trials

_ALTERNATING = Notice(
    "alternating",
    "The variants do not fit in memory together, so each was loaded alone, in alternating rounds. "
    "Intervals are wider that way; more --rounds narrow them.",
)


class Crowded(Exception):
    """The variants fit in memory one at a time, but not together."""


@dataclass
class Schedule:
    plan: Plan
    crew: Crew
    trials: Trials
    results: ResultsFile
    rounds: Rounds
    redactor: Redactor
    display: Display

    def carry_out(self) -> None:
        self._run = run = self.results.run
        self._names = [variant.name for variant in run.header.variants]
        self._numbers = {case: number for number, case in enumerate(run.header.cases, start=1)}
        self._refusals: list[InputError] = []
        try:
            if len(self._names) > 1 and (self.plan.workers == "alternate" or _ALTERNATING in run.notices):
                self._alternate()
            else:
                self._together()
        except Crowded:
            self.crew.stop_all()
            self.results.add(_ALTERNATING)
            self._alternate()
        if len(self._refusals) == len(self._names) and run.is_empty:
            raise self._refusals[0]

    def _together(self) -> None:
        for round in self.rounds.together():
            for case in self._numbers:
                self._fill(case, self._names, round)
            self.crew.stop_all()

    def _alternate(self) -> None:
        cases = [c for c in self._numbers if not self.rounds.was_done_together(c, self._live(c, self._names))]
        for round in self.rounds.alternating():
            # The baseline goes first, as its alphabet decides the prompts.
            for name in self._names[::-1] if round.number % 2 else self._names:
                for case in cases:
                    self._fill(case, [name], round)
                self.crew.stop_all()

    def _live(self, case: Case, names: Sequence[str]) -> list[str]:
        return [name for name in names if not self._run.failure(name, case)]

    def _fill(self, case: Case, names: Sequence[str], round: Round) -> None:
        """Gives the case this round's trials, the variants taking turns."""
        counts = Counter(t.variant for name in names for t in self._run.trials(name, case) if t.round == round.label)
        while live := self._live(case, names):
            index = min(counts[name] for name in live)
            due = [name for name in live if counts[name] == index]
            if due == live and self.rounds.has_enough(case, live, round, index):
                return
            if round.number:
                self.crew.start_at_once(due)
            for name in due:  # all before the first trial, so that no loading comes between a pair
                with self._recovery(name, case):
                    self.crew.worker(name)
                    self._check_room()
                    self._announce(case, round)
                    self.trials.warm_up(name, case)
            pair = index if due == live else -1 - index  # its twin ran before an interruption, so they are no pair
            for name in balanced(names, f"{self.plan.seed}/{case}/{round.label}", index):
                if name in self._live(case, due):
                    self._announce(case, round, len(self._run.trials(name, case)) + 1)
                    with self._recovery(name, case):
                        self.trials.measure(name, case, round.label, pair, round.alone)
                        counts[name] += 1

    def _announce(self, case: Case, round: Round, trial: int | None = None) -> None:
        of_rounds = f"Round {round.number + 1} of {round.total}. " if round.total > 1 else ""
        self.display.stage(f"{of_rounds}Case {self._numbers[case]} of {len(self._numbers)}: {case}")
        if trial:
            self.display.detail(f"trial {trial}" + (f" of {self.plan.num_trials}" if self.plan.num_trials else ""))

    def _check_room(self) -> None:
        if self.plan.workers == "auto" and self.crew.overfills_memory():
            raise Crowded

    @contextmanager
    def _recovery(self, name: str, case: Case) -> Iterator[None]:
        """Turns a failure into its row's status. The next case gets a new worker."""
        try:
            yield
        except InputError as error:
            if any(self._run.trials(name, one) for one in self._run.header.cases):
                raise  # it worked before, so saving this would spoil a file that can still be resumed
            self._refusals.append(error)
            self._fail(name, None, MeasureError("error", str(error)))
        except MeasureError as error:
            # A server that finds its GPU taken just exits, so any death while loading may be for lack of room.
            died_loading = error.status == "error" and name not in self._run.loaded
            may_lack_room = died_loading or error.status == "out_of_memory"
            if may_lack_room and len(self.crew) > 1 and self.plan.workers == "auto":
                self._try_alone(name, case)
            self._fail(name, case if name in self._run.loaded else None, error)

    def _try_alone(self, name: str, case: Case) -> None:
        self.crew.stop_all()
        try:
            self.trials.rehearse(name, case)
        except (MeasureError, InputError):
            return
        raise Crowded

    def _fail(self, name: str, case: Case | None, error: MeasureError) -> None:
        if error.status != "too_long":
            self.crew.stop(name)
        self.results.add(Failure(name, case, error.status, self.redactor.text(error.message)))
