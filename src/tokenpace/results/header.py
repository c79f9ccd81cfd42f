"""What a header's untyped parts must hold: the options and the machine that a summary depends on."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tokenpace.records import Header
from tokenpace.records.constraints import Amount


class _Strict(BaseModel, strict=True, defer_build=True):
    pass


class _Criteria(_Strict):
    margin: float = Field(ge=0)
    slo: dict[Annotated[str, Field(pattern=r"^(ttft|tpot|latency)(\.p[1-9]\d?(\.\d+)?)?$")], float] = {}
    find: Literal["concurrency", "rate", "speed"] | None = None
    think_time: Amount = 0
    slo_target: float | None = Field(None, gt=0, le=1)
    max_error_rate: float = 0
    dataset_rows: int = 0
    shared_prefix: int | None = Field(None, ge=0, le=1 << 53)
    clients: int = Field(1, ge=1, le=1 << 16)
    delay: Amount = 0
    fail_if_slower: float | None = Field(ge=0)
    fail_if_memory_grows: float | None = Field(ge=0)
    quality: str | None = None
    quality_digest: str | None = None
    max_kl: float | None = Field(None, ge=0)


class _Gpu(_Strict):
    name: str


class _Machine(_Strict):
    cpu: str
    cores: int | None
    memory_bytes: Amount
    cpu_cache_bytes: Amount | None = None
    gpus: list[_Gpu]


class _QuantizationType(_Strict):
    name: str
    source: str
    path: str


class _LeftOut(_Strict):
    name: str
    reason: str


class _TuneOptions(_Strict):
    goal: Literal["output_tps", "decode_tps", "prefill_tps"]
    max_kl: float | None = Field(ge=0)
    max_memory: int | None = Field(gt=0, lt=1 << 80)
    builds_on: dict[str, list[str]]
    levels: list[_QuantizationType]
    left_out: list[_LeftOut]
    fixed: list[str] | None


def check_header(header: Header) -> None:
    """Raise ValueError if a header describes no run that could have been made."""
    experiment, names = header.experiment, header.experiment.names
    criteria = _Criteria.model_validate(experiment.options)
    _Machine.model_validate(header.environment)
    if not (experiment.variants and experiment.cases) or (criteria.slo and not criteria.slo_target):
        raise ValueError("the plan is incomplete")
    if not experiment.is_race:
        return
    if len(experiment.cases) != 1 or not header.budget.budget:
        raise ValueError("a tune has one case, and a budget")
    for name, parents in _TuneOptions.model_validate(experiment.options).builds_on.items():
        if not (parents and set(parents) <= set(names[: names.index(name)])):
            raise ValueError("a candidate builds on one that does not come before it")
