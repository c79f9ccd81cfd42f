"""What a record must hold, beyond its types, for the analysis to make sense of it. Each raises ValueError."""

from collections.abc import Iterable
from dataclasses import astuple
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tokenpace.records import End, Header, Loaded, ModelShape, Record, Run, Trial

_LARGEST = 1e30
_Amount = Annotated[float, Field(ge=0, lt=_LARGEST)]


class _Criteria(BaseModel, strict=True, defer_build=True):
    """The options of a saved plan that its analysis depends on."""

    num_trials: int | None
    precision: float = Field(ge=0)
    margin: float = Field(ge=0)
    slo: dict[Literal["ttft", "tpot", "latency"], float] = {}
    slo_target: float | None = Field(None, gt=0, le=1)
    max_error_rate: float = 0
    dataset_rows: int = 0
    fail_if_slower: float | None = Field(ge=0)
    fail_if_memory_grows: float | None = Field(ge=0)


class _Gpu(BaseModel, strict=True, defer_build=True):
    name: str


class _Machine(BaseModel, strict=True, defer_build=True):
    cpu: str
    cores: int | None
    memory_bytes: _Amount
    cpu_cache_bytes: _Amount | None = None
    gpus: list[_Gpu]


def check_header(header: Header) -> None:
    criteria = _Criteria.model_validate(header.plan)
    _Machine.model_validate(header.environment)
    _check_amounts(size for case in header.cases for size in astuple(case))
    if not (header.variants and header.cases) or (criteria.slo and not criteria.slo_target):
        raise ValueError("the plan is incomplete")


def check_record(record: Record, run: Run) -> None:
    match record:
        case Trial():
            _check_trial(record, run)
        case Loaded():
            if all(variant.name != record.variant for variant in run.header.variants):
                raise ValueError(f"the header has no variant {record.variant!r}")
            _check_amounts([record.weights_bytes, record.load_s])
            if isinstance(shape := record.shape, ModelShape):
                _check_amounts([*astuple(shape)[:-1], *shape.windows, 1 - shape.active_share])
                _check_divisors([shape.dense_bytes, shape.head_parameters])
        case End():
            for limits in (record.limits or {}).values():
                _check_divisors([limits.bandwidth, limits.matmul.get("float32", 0), *limits.matmul.values()])


def _check_trial(trial: Trial, run: Run) -> None:
    if not trial.traces:
        raise ValueError("a trial has no requests")
    if trial.variant not in run.loaded:
        raise ValueError(f"the variant {trial.variant!r} was never loaded")
    if trial.case not in run.cases:
        raise ValueError("the header has no such case")
    _check_amounts([trial.peak_memory_bytes, *(trial.rank_peaks or ())])
    for trace in trial.traces:
        if any(before > after for before, after in pairwise((trace.start, *trace.ticks))):
            raise ValueError("a request's times are out of order")
        _check_amounts([trace.prompt_tokens, trace.generated_tokens, trace.wasted_slots, trace.least_prompt_tokens])


def _check_amounts(amounts: Iterable[float | None]) -> None:
    if not all(0 <= (amount or 0) < _LARGEST for amount in amounts):
        raise ValueError("a count is negative, or impossibly large")


def _check_divisors(divisors: list[float]) -> None:
    if not all(1 <= divisor < _LARGEST for divisor in divisors):
        raise ValueError("a size is impossible")
