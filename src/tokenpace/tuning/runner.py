"""Carries a tune out: takes the race's moves within their limits, and keeps the account of wall time."""

from contextlib import suppress
from pathlib import Path

from tokenpace.engines.llama_cpp import levels
from tokenpace.errors import InputError
from tokenpace.pauses import monotonic
from tokenpace.records import Variant, notice
from tokenpace.records.tuning import Final, Spent, Task
from tokenpace.runner.backend import RunnerHooks, Work
from tokenpace.runner.executor import Executor
from tokenpace.tuning import screening
from tokenpace.tuning.candidates import with_candidates
from tokenpace.tuning.options import RacePlan
from tokenpace.tuning.policy import Move, next_move
from tokenpace.worker.handle import OutOfTime


class _Tuner:
    """Hands a tune's actions to the executor, each with its limits in time."""

    def __init__(self, executor: Executor, plan: RacePlan, variants: list[Variant]) -> None:
        self._executor = executor
        self._plan = plan
        self._settings = {variant.name: variant.settings for variant in variants}
        self._accounted_until = plan.started

    def run(self) -> None:
        """Take the race's moves until it has no more."""
        executor = self._executor
        for one in self._plan.left_out:
            executor.display.warn(notice("left_out", name=one.name, reason=one.reason))
        self._account("setup", [])
        while move := next_move(executor.run):
            if isinstance(move, Final):
                executor.results.add(move)
                continue
            try:
                self._take(move)
            except OutOfTime:
                executor.pool.stop_all()
            finally:
                self._account(move.task, move.action.variants)
        self._refuse_a_baseline_that_never_loaded()

    def _take(self, move: Move) -> None:
        executor, action = self._executor, move.action
        limit = executor.pool.time_limit
        limit.deadline = monotonic() + move.seconds
        doing = {"screening": "loading", "scoring": "scoring"}.get(move.task)
        complaint = f"{doing} took over {move.patience:,.0f} s, more than its share of --budget" if doing else ""
        limit.allow(move.patience, complaint or f"it hung, with no answer within {move.patience:,.0f} s")
        for name in action.variants:
            with executor.recovery(name, action.case):
                self._make_its_file(name, limit.deadline)
        if not any(executor.run.failure(name, action.case) for name in action.variants):
            executor.take(action)

    def _make_its_file(self, name: str, deadline: float) -> None:
        """Make a candidate's GGUF file, if it is one of tune's own and is not there yet."""
        settings = self._settings[name]
        for level in self._plan.levels:
            if level.path == settings["model"] and not Path(level.path).exists():
                self._executor.pool.stop_all()  # llama-quantize needs the memory.
                self._executor.display.stage(f"Making {level.path}")
                with suppress(TimeoutError):
                    levels.make(level, levels.quantizer(settings) or levels.QUANTIZER, deadline - monotonic())
                    return
                raise OutOfTime

    def _account(self, task: Task, variants: list[str]) -> None:
        """Save all the time since the last entry, so that none goes uncounted."""
        now = monotonic()
        self._executor.results.add(Spent(task, variants, now - self._accounted_until))
        self._accounted_until = now

    def _refuse_a_baseline_that_never_loaded(self) -> None:
        """Raise `InputError` if the baseline could not be loaded at all, as `tokenpace run` does."""
        run = self._executor.run
        failure = run.failure(run.experiment.names[0], None)
        if failure and failure.status == "error" and not run.race.trials:
            raise InputError(failure.message)


def _follow(executor: Executor, work: Work) -> None:
    assert isinstance(work.plan, RacePlan)
    _Tuner(executor, work.plan, work.variants).run()


HOOKS = RunnerHooks(find_variants=with_candidates, follow=_follow, inspectors={"screening": screening.inspect})
