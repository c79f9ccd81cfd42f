"""A plan, set up and carried out."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenpace import environment
from tokenpace.errors import InputError
from tokenpace.hardware import disturbances
from tokenpace.plan import grid
from tokenpace.plan.build import build
from tokenpace.plan.options import LoadPlan, Plan, RunPlan, Setting
from tokenpace.prompts.dataset import Dataset, read_dataset
from tokenpace.records import Case, End, Header, Notice, Run, Variant
from tokenpace.redaction import Redactor
from tokenpace.results.writing import ResultsFile, SaveError, latest_like
from tokenpace.runner.crew import Crew
from tokenpace.runner.display import Display
from tokenpace.runner.ending import finish
from tokenpace.runner.follower import Follower
from tokenpace.runner.rounds import IsPrecise, Rounds
from tokenpace.runner.schedule import Schedule
from tokenpace.runner.traffic import Traffic
from tokenpace.runner.trials import Trials
from tokenpace.runner.workloads import Real, Synthetic, Workload
from tokenpace.worker import launchers
from tokenpace.worker.placement import Placement

StoppingRule = Callable[[Run], IsPrecise]

# The header spells these out as its variants and cases, or they have no bearing on the figures.
_NOT_SAVED = {"set", "vary", "variant", "cases", "output", "resume", "timeout", "header", "api_key_env"}


@dataclass(frozen=True)
class Session:
    run: Run
    path: Path | None  # None on the ranks that a launcher started beside rank 0
    interrupted: bool = False


def measure(kind: type[Plan], options: dict[str, Any], stopping_rule: StoppingRule, display: Display) -> Session:
    launcher = launchers.detect() if kind is RunPlan else None
    if launcher and launcher.rank:
        Follower(launcher, lambda: build(kind, options), display.log).serve()
        return Session(Run(_header(kind(), [Variant("default", {})], [], None, Redactor({})), [End()]), None)
    # The ranks meet first, so that none is left waiting when the plan turns out to be wrong.
    with closing(Placement(launcher)) as placement:
        plan = build(kind, options)
        variants = grid.variants(plan, launcher.defaults if launcher else {})
        redactor = Redactor([variant.settings for variant in variants], plan.secrets())
        try:
            variants = _named([Variant(redactor.text(variant.name), variant.settings) for variant in variants])
            return _measure(plan, variants, placement, redactor, stopping_rule, display)
        except InputError as error:
            raise InputError(redactor.text(str(error))) from None


def _named(variants: list[Variant]) -> list[Variant]:
    name, count = Counter(variant.name for variant in variants).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} variants are named {name!r}: tell them apart with --variant 'name=...'")
    return variants


def _measure(
    plan: Plan,
    variants: list[Variant],
    placement: Placement,
    redactor: Redactor,
    stopping_rule: StoppingRule,
    display: Display,
) -> Session:
    if len(variants) == 1 and (plan.fail_if_slower is not None or plan.fail_if_memory_grows is not None):
        raise InputError("a gate needs variants to compare: add --vary, or use `tokenpace compare`")
    cases = grid.cases(plan)
    dataset = _dataset(plan, max(case.batch_size or case.concurrency or 1 for case in cases), display)
    results = _open(plan, _header(plan, variants, cases, dataset, redactor))
    crew = Crew(plan, variants, placement, results, redactor, display)
    real = Real(plan, dataset.samples, results.add) if dataset else None
    workload: Workload = real or Synthetic(plan)
    if isinstance(plan, LoadPlan):
        workload = Traffic(plan, results.run, real, results.add)
    trials = Trials(plan, crew, workload, results, redactor)
    rounds = Rounds(plan, results.run, stopping_rule(results.run))
    with closing(results):
        try:
            for notice in dataset.notices if dataset else ():
                results.add(notice)
            if not results.run.finished:
                _warn_of_disturbances(plan, variants, results, display)
                Schedule(plan, crew, trials, results, rounds, redactor, display).carry_out()
                finish(results, variants, display)
        except KeyboardInterrupt:
            return Session(results.run, results.path, interrupted=True)
        except SaveError as error:
            results.run.add(Notice("unsaved", f"{error}. Make room, then pass --resume."))
        except InputError as error:
            if trials.saved:  # a worker that loaded before no longer does, and the figures so far still stand
                results.run.add(Notice("incomplete", redactor.text(f"A worker could not be restarted: {error}")))
                return Session(results.run, results.path)
            if not plan.resume and results.run.is_empty:
                results.path.unlink()  # so that the corrected command can use the same -o
            raise
        finally:
            crew.stop_all()
    return Session(results.run, results.path)


def _warn_of_disturbances(plan: Plan, variants: list[Variant], results: ResultsFile, display: Display) -> None:
    if isinstance(plan, LoadPlan):  # whose server may rightly be what keeps this machine busy
        return
    may_use_gpus = isinstance(plan, RunPlan) and any(one.settings.get("device") != "cpu" for one in variants)
    known = {notice.code for notice in results.run.notices}
    for notice in disturbances.found(may_use_gpus):
        display.warn(notice.message)
        if notice.code not in known:
            results.add(notice)


def _header(
    plan: Plan, variants: list[Variant], cases: list[Case], dataset: Dataset | None, redactor: Redactor
) -> Header:
    shorthands = {name for name, flag in plan.flags().items() if isinstance(flag, Setting)}
    options = plan.model_dump(mode="json", exclude=_NOT_SAVED | shorthands | set(plan.dimensions), warnings=False)
    if dataset:
        options |= {"dataset_digest": dataset.digest, "dataset_rows": len(dataset.samples)}
    shown = [Variant(variant.name, redactor.value(variant.settings)) for variant in variants]
    return Header(plan.command, redactor.value(options), shown, cases, environment.describe())


def _open(plan: Plan, header: Header) -> ResultsFile:
    path = plan.output and plan.output.expanduser()
    return ResultsFile.resume(path or latest_like(header), header) if plan.resume else ResultsFile.create(path, header)


def _dataset(plan: Plan, largest_batch: int, display: Display) -> Dataset | None:
    if not plan.dataset:
        return None
    display.stage(f"Reading {plan.dataset}")
    limit = largest_batch if plan.samples == "batch" else plan.samples
    return read_dataset(plan.dataset, plan.dataset_config, plan.split, plan.column, limit, plan.chat)
