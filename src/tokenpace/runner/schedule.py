"""Which trial comes next, when a case has had enough, and what follows a failure."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil

from tokenpace.errors import InputError, MeasureError
from tokenpace.plan.options import Plan
from tokenpace.records import Case, End, Failure, Notice
from tokenpace.redaction import Redactor
from tokenpace.results import ResultsFile
from tokenpace.runner.crew import Crew
from tokenpace.runner.display import Display
from tokenpace.runner.order import balanced
from tokenpace.runner.trials import Trials

IsPrecise = Callable[[Case, Sequence[str]], bool]

# A few trials can agree by luck, and stopping on that luck would make intervals too narrow.
LEAST_TRIALS = 6
LEAST_PAIRS = 10
MOST_TRIALS = 1000
ALTERNATING_ROUNDS = 4
COMPARING_ROUNDS = 6
_LEAST_A_ROUND = 3  # with fewer trials than this, restarts would be most of the run
_ALTERNATING = Notice(
    "alternating",
    "The variants do not fit in memory together, so each was loaded alone, in alternating rounds. "
    "Intervals are wider that way; more --rounds narrow them.",
)


@dataclass(frozen=True)
class Round:
    """One life of the workers: the `number`th of `total`, saved in trials as `label`."""

    number: int
    total: int
    label: int
    alone: bool = False


class Crowded(Exception):
    """The variants fit in memory one at a time, but not together."""


@dataclass
class Schedule:
    plan: Plan
    crew: Crew
    trials: Trials
    results: ResultsFile
    is_precise: IsPrecise
    redactor: Redactor
    display: Display

    def carry_out(self) -> None:
        self._run = run = self.results.run
        self._names = [variant.name for variant in run.header.variants]
        self._refusals: list[InputError] = []
        if run.finished:
            return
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
        self.results.add(End())

    def _rounds(self, default: int) -> int:
        return min(self.plan.rounds or default, self.plan.num_trials or MOST_TRIALS)

    def _rounds_together(self) -> int:
        """Identical processes differ in speed by a few percent, which only restarting them reveals."""
        is_long = (self.plan.num_trials or MOST_TRIALS) >= COMPARING_ROUNDS * _LEAST_A_ROUND
        return self._rounds(COMPARING_ROUNDS if self.plan.command == "run" and len(self._names) > 1 and is_long else 1)

    def _together(self) -> None:
        total = self._rounds_together()
        for number in range(total):
            for case in self._run.header.cases:
                self._fill(case, self._names, Round(number, total, number))
            self.crew.stop_all()

    def _alternate(self) -> None:
        total, first_label = self._rounds(ALTERNATING_ROUNDS), self._rounds_together()
        cases = [case for case in self._run.header.cases if not self._was_done_together(case)]
        for number in range(total):
            # The baseline goes first, as its alphabet decides the prompts.
            for name in self._names[::-1] if number % 2 else self._names:
                for case in cases:
                    self._fill(case, [name], Round(number, total, first_label + number, alone=True))
                self.crew.stop_all()

    def _was_done_together(self, case: Case) -> bool:
        live = self._live(case, self._names)
        rows = [self._run.trials(name, case) for name in live]
        if not rows or self._rounds_together() > 1 or any(trial.alone for row in rows for trial in row):
            return False
        return self._has_enough(case, live, Round(0, 1, 0), min(map(len, rows)))

    def _live(self, case: Case, names: Sequence[str]) -> list[str]:
        return [name for name in names if not self._run.failure(name, case)]

    def _fill(self, case: Case, names: Sequence[str], round: Round) -> None:
        """Gives the case this round's trials, the variants taking turns."""
        counts = Counter(t.variant for name in names for t in self._run.trials(name, case) if t.round == round.label)
        while live := self._live(case, names):
            index = min(counts[name] for name in live)
            due = [name for name in live if counts[name] == index]
            if due == live and self._has_enough(case, live, round, index):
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
        cases = self._run.header.cases
        of_rounds = f"Round {round.number + 1} of {round.total}. " if round.total > 1 else ""
        self.display.stage(f"{of_rounds}Case {cases.index(case) + 1} of {len(cases)}: {case}")
        if trial:
            self.display.detail(f"trial {trial}" + (f" of {self.plan.num_trials}" if self.plan.num_trials else ""))

    def _has_enough(self, case: Case, names: list[str], round: Round, count: int) -> bool:
        rows = [self._run.trials(name, case) for name in names]
        if self.plan.num_trials:
            return min(map(len, rows)) >= ceil(self.plan.num_trials * (round.number + 1) / round.total)
        costs = [(t.round, t.usage.wall + self.plan.delay) for row in rows for t in row]
        spent = sum(cost for label, cost in costs if label == round.label)
        share = self.plan.max_time / round.total / (len(self._names) if round.alone else 1)
        if round.alone and spent >= share:
            return True
        if not round.alone and sum(cost for _, cost in costs) >= self.plan.max_time:
            return True  # even in an early round, if trials are long
        if (spent >= share and count % 2 == 0) or count >= MOST_TRIALS / round.total:
            return True
        if len(names) > 1:
            return count >= LEAST_PAIRS and count % 2 == 0 and self.is_precise(case, names)
        return count >= LEAST_TRIALS and self.is_precise(case, names)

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
            may_lack_room = error.status == "out_of_memory" or (
                error.status == "error" and name not in self._run.loaded
            )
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
