"""Checks that a saved record makes sense, beyond having the right types. Each raises ValueError."""

from collections.abc import Iterable
from dataclasses import astuple
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tokenpace.records import Budget, Case, End, Failure, Header, Loaded, ModelShape, Placed, Record, Run, Trial, WarmUp
from tokenpace.records.profile import OperatorTimes, PartTimes
from tokenpace.records.quality import Score
from tokenpace.records.terms import Terms
from tokenpace.records.tuning import Final, Spent
from tokenpace.results.profile_checks import check_profile
from tokenpace.results.tuning_checks import check_tuning_header, check_tuning_record

_LARGEST = 1e30
_MOST_NATS_A_TOKEN = 500
_Amount = Annotated[float, Field(ge=0, lt=_LARGEST)]


class _Criteria(BaseModel, strict=True, defer_build=True):
    """The options of a saved experiment that its summary depends on."""

    margin: float = Field(ge=0)
    slo: dict[Annotated[str, Field(pattern=r"^(ttft|tpot|latency)(\.p[1-9]\d?(\.\d+)?)?$")], float] = {}
    find: Literal["concurrency", "rate", "speed"] | None = None
    think_time: _Amount = 0
    slo_target: float | None = Field(None, gt=0, le=1)
    max_error_rate: float = 0
    dataset_rows: int = 0
    shared_prefix: int | None = Field(None, ge=0, le=1 << 53)
    clients: int = Field(1, ge=1, le=1 << 16)
    delay: _Amount = 0
    fail_if_slower: float | None = Field(ge=0)
    fail_if_memory_grows: float | None = Field(ge=0)
    quality: str | None = None
    quality_digest: str | None = None
    max_kl: float | None = Field(None, ge=0)


class _Gpu(BaseModel, strict=True, defer_build=True):
    name: str


class _Machine(BaseModel, strict=True, defer_build=True):
    cpu: str
    cores: int | None
    memory_bytes: _Amount
    cpu_cache_bytes: _Amount | None = None
    gpus: list[_Gpu]


def check_header(header: Header) -> None:
    experiment = header.experiment
    criteria = _Criteria.model_validate(experiment.options)
    _check_amounts(astuple(header.budget))
    _Machine.model_validate(header.environment)
    _check_amounts(size for case in experiment.cases for size in astuple(case))
    if not (experiment.variants and experiment.cases) or (criteria.slo and not criteria.slo_target):
        raise ValueError("the plan is incomplete")
    if experiment.command == "tune":
        check_tuning_header(header)


def check_record(record: Record, run: Run) -> None:
    match record:
        case Trial():
            _check_trial(record, run)
        case PartTimes() | OperatorTimes():
            check_profile(record, run)
        case Loaded():
            if record.variant not in run.experiment.names:
                raise ValueError(f"the header has no variant {record.variant!r}")
            _check_amounts([record.weights_bytes, record.load_s])
            if isinstance(shape := record.shape, ModelShape):
                _check_amounts([*astuple(shape)[:-1], *shape.windows, 1 - shape.active_share])
                _check_divisors([shape.dense_bytes, shape.head_parameters])
        case Failure(case=Case() as case) | WarmUp(case=case) if run.experiment.is_search:
            _check_case(case, run)
        case Score():
            _check_score(record, run)
        case Budget():
            _check_amounts(astuple(record))
            check_tuning_record(record, run)
        case Terms():
            if not record.prices.keys() <= set(run.experiment.names):
                raise ValueError("a price is of a variant that the header does not have")
            _check_amounts([record.fail_if_slower, record.fail_if_memory_grows, *record.prices.values()])
        case Spent() | Final():
            check_tuning_record(record, run)
        case End() | Placed():
            for limits in (record.limits or {}).values():
                _check_divisors([limits.bandwidth, limits.matmul.get("float32", 0), *limits.matmul.values()])


def _check_case(case: Case, run: Run) -> None:
    _check_amounts(astuple(case))
    if case in run.experiment.case_numbers:
        return
    planned = run.header.experiment.cases if run.experiment.is_search else []
    if not any(case == one.at_level(case.level) for one in planned):
        raise ValueError("the header has no such case")


def _check_trial(trial: Trial, run: Run) -> None:
    if not (trial.traces or run.has_earlier_parts(trial)):
        raise ValueError("a trial has no requests")
    if trial.variant not in run.loaded:
        raise ValueError(f"the variant {trial.variant!r} was never loaded")
    _check_case(trial.case, run)
    if len({len(values) for values in (trial.server_metrics or {}).values()}) > 1:
        raise ValueError("the server's metrics are not all as long")
    _check_amounts(value for part in (trial.readings, *(trial.part_readings or ())) for value in part.values())
    _check_amounts([trial.cost_s, *(seconds for turn in trial.turns or () for seconds in (turn.end, turn.lost_s))])
    # A search starts more clients by itself, up to one for each core.
    most_clients = max(run.experiment.options.get("clients", 1), run.environment["cores"] or 1)
    for trace in trial.traces:
        if any(before > after for before, after in pairwise((trace.start, *trace.ticks))):
            raise ValueError("a request's times are out of order")
        _check_amounts([trace.prompt_tokens, trace.generated_tokens, trace.wasted_slots, trace.least_prompt_tokens])
        _check_amounts([trace.asked_tokens, trace.prompt_bytes, trace.conversation, trace.number])
        if not 0 <= (trace.client or 0) < most_clients:
            raise ValueError("a request is from a client that the run did not have")
        _check_amounts([trace.cached_tokens, trace.shared_tokens, trace.turn, trace.drafted_tokens])
        most_accepted = min(trace.drafted_tokens or 0, max(0, trace.generated_tokens - 1))
        if not 0 <= (trace.accepted_in_prefill or 0) <= (trace.accepted_tokens or 0) <= most_accepted:
            raise ValueError("a request accepted more tokens than it drafted or generated")


def _check_score(score: Score, run: Run) -> None:
    if score.variant not in run.loaded:
        raise ValueError(f"the variant {score.variant!r} was never loaded")
    if bool(score.passages) == bool(score.error):
        raise ValueError("a score has neither passages nor an error, or both")
    _check_divisors([passage.tokens for passage in score.passages])
    for one in score.passages:
        _check_amounts([one.kl, one.agreed, one.tokens - one.agreed])
        if max(one.kl, abs(one.extra_loss)) > _MOST_NATS_A_TOKEN * one.tokens:
            raise ValueError("a score is impossibly large")


def _check_amounts(amounts: Iterable[float | None]) -> None:
    if not all(0 <= (amount or 0) < _LARGEST for amount in amounts):
        raise ValueError("a count is negative, or impossibly large")


def _check_divisors(divisors: list[float]) -> None:
    if not all(1 <= divisor < _LARGEST for divisor in divisors):
        raise ValueError("a size is impossible")
