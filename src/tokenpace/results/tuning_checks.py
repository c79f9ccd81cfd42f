"""Checks of what a tune saves. Each raises ValueError."""

from typing import Literal

from pydantic import BaseModel, Field

from tokenpace.records import Budget, Header, Run
from tokenpace.records.tuning import Final, Spent

_LONGEST_SECONDS = 1e9


class _Level(BaseModel, strict=True, defer_build=True):
    name: str
    source: str
    path: str


class _LeftOut(BaseModel, strict=True, defer_build=True):
    name: str
    reason: str


class _Options(BaseModel, strict=True, defer_build=True):
    goal: Literal["output_tps", "decode_tps", "prefill_tps"]
    max_kl: float | None = Field(ge=0)
    max_memory: int | None = Field(gt=0, lt=1 << 80)
    builds_on: dict[str, list[str]]
    levels: list[_Level]
    left_out: list[_LeftOut]
    fixed: list[str] | None


def check_tuning_header(header: Header) -> None:
    experiment = header.experiment
    options, names = _Options.model_validate(experiment.options), experiment.names
    if len(experiment.cases) != 1 or not header.budget.budget:
        raise ValueError("a tune has one case, and a budget")
    for name, parents in options.builds_on.items():
        if not (parents and set(parents) <= set(names[: names.index(name)])):
            raise ValueError("a candidate builds on one that does not come before it")


def check_tuning_record(record: Spent | Final | Budget, run: Run) -> None:
    names, is_tune = run.experiment.names, run.experiment.command == "tune"
    if isinstance(record, Budget):
        if is_tune and not record.budget:
            raise ValueError("a tune has no budget")
        return
    if not is_tune:
        raise ValueError("only a tune has such a record")
    if not 0 <= record.seconds < _LONGEST_SECONDS:
        raise ValueError("a time is negative, or impossibly long")
    if not set(record.variants) <= set(names):
        raise ValueError("the header has no such candidate")
    if isinstance(record, Final):
        raced = {trial.variant for trial in run.race.trials if not trial.turns}
        is_pair = len(set(record.variants)) == len(record.variants) <= 2
        if not (is_pair and record.variants[:1] == names[:1] and set(record.variants) <= raced):
            raise ValueError("a final is between the baseline and one other that raced")
