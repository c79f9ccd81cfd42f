"""The summary's JSON, as types. It is public: fields may be added, and never changed."""

from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

from tokenpace.records import CommandName, Notice, Settings, Status
from tokenpace.stats.intervals import Figure
from tokenpace.stats.speedups import Method, Outcome, Verdict
from tokenpace.summary.schema.profile import Difference, PartFigures, PhaseFigures
from tokenpace.summary.schema.traffic import ServerState, ServiceLevel, SloResult, TurnFigures
from tokenpace.summary.schema.tuning import Tuning


class MetricValue(Figure, total=False):
    mean: float | None
    p50: float | None
    p90: float | None
    p99: float | None


class Limit(TypedDict):
    bound: Literal["memory", "compute", "overhead"] | None
    decode_ceiling_tps: float | None
    prefill_ceiling_tps: float | None
    text: str
    advice: str | None


class Memory(TypedDict):
    weights_bytes: int | None
    kv_cache_bytes: int | None
    other_bytes: int | None


class Energy(TypedDict):
    covers: str | None
    reason: str | None  # why the row has no energy figures


class Hardware(TypedDict):
    node: str
    cpu: str
    gpu: str | None
    gpu_ids: list[str]


class RowDeviation(TypedDict):
    kind: str
    planned: float
    actual: float


class Row(TypedDict):
    variant: str
    settings: Settings
    case: dict[str, Any]
    status: Status
    message: str | None
    trials: int
    memory_kind: str | None
    rank_peak_bytes: list[float] | None
    counts: dict[str, int | None]
    failures: dict[str, int]
    lengths: dict[str, dict[str, float] | None]
    deviations: list[RowDeviation]  # empty if the work was as planned
    compile_s: float | None
    metrics: dict[str, MetricValue]
    limit: NotRequired[Limit]  # these three are of local runs alone
    memory: NotRequired[Memory]
    energy: NotRequired[Energy]
    partial: NotRequired[bool]  # these are of `load` alone
    queue_growing: NotRequired[bool | None]
    shared_share: NotRequired[float | None]
    turns: NotRequired[list[TurnFigures]]
    server: NotRequired[ServerState | None]
    slo: NotRequired[SloResult | None]
    clock_error_ms: NotRequired[float | None]  # with --ray alone
    hardware: NotRequired[Hardware]  # of `run` and `tune` with --ray alone


class VariantInfo(TypedDict):
    name: str
    settings: Settings
    libraries: dict[str, str]
    load_s: float | None
    weights_bytes: int | None
    context_tokens: int | None
    limits: dict[str, Any] | None
    gpus: NotRequired[list[str]]  # the names of those that it used, where its engine tells


class Comparison(TypedDict):
    baseline: str
    variant: str
    case: dict[str, Any]
    metric: str
    speedup: Figure
    verdict: Verdict
    method: Method
    trials: int  # of each side
    more_trials: int | None
    more_seconds: float | None  # of --max-time, for those trials


class NotComparable(TypedDict):
    """Stands in place of a comparison where two rows did different work."""

    baseline: str
    variant: str
    case: dict[str, Any]
    metric: str
    speedup: None
    verdict: Literal["not_comparable"]
    reason: str
    method: Method
    trials: int
    more_trials: None
    more_seconds: None


class CostRatio(TypedDict):
    variant: str
    ratio: Figure


class CostRanking(TypedDict):
    order: list[str]  # the cheapest first
    tied: list[str]  # the others that were not told apart from it
    against_cheapest: list[CostRatio]  # how many times as much each of the others costs


class Ranking(TypedDict):
    case: dict[str, Any]
    metric: str
    order: list[str]  # the best first
    tied: list[str]  # the others that were not told apart from the best
    against_best: list[Comparison]  # each of the others, with the best as its baseline
    cost: CostRanking | None  # where each has a price


class Outputs(TypedDict):
    requests: int
    identical_share: float
    token_share: float
    first_parting: int | None


class Finding(TypedDict):
    baseline: str
    variant: str
    case: dict[str, Any]
    memory_ratio: float | None
    outputs: Outputs | None
    text: str


class QualityResult(TypedDict):
    baseline: str
    variant: str
    file: str | None  # of --quality, or None for the built-in prompts
    own_answers: bool  # whether the baseline's answers were scored, and not the file's own text
    tokens: int
    kl: Figure  # nats a token
    top1_agreement: Figure
    perplexity_ratio: Figure
    within_limit: bool | None  # of --max-kl
    not_covered: list[str]  # what was timed that the score does not cover
    message: str | None  # why it has no score


class Warning(TypedDict):
    code: str
    message: str


class GateResult(TypedDict):
    outcome: Outcome
    passed: bool
    reasons: list[str]
    doubts: list[str]


class Figures(TypedDict):
    format: int
    command: CommandName
    environment: dict[str, Any]
    variants: list[VariantInfo]
    rows: list[Row]
    comparisons: list[Comparison | NotComparable]
    rankings: list[Ranking]
    findings: list[Finding]
    warnings: list[Warning]
    service_levels: list[ServiceLevel]
    quality: NotRequired[list[QualityResult]]
    tuning: NotRequired[Tuning]
    gate: NotRequired[GateResult]
    profile: NotRequired[list[PartFigures]]  # these three are of `profile` alone
    profile_phases: NotRequired[list[PhaseFigures]]
    profile_differences: NotRequired[list[Difference]]


def with_speedups(figures: Figures) -> list[Comparison]:
    """Return the comparisons that have a speedup."""
    return [one for one in figures["comparisons"] if one["verdict"] != "not_comparable"]


def not_comparable(figures: Figures) -> list[NotComparable]:
    """Return the comparisons that were refused, because the two rows did different work."""
    return [one for one in figures["comparisons"] if one["verdict"] == "not_comparable"]


@dataclass
class Analysis:
    """A summary whose warnings are still data. `report/warnings/` words them, and so fills `figures["warnings"]`."""

    figures: Figures
    notices: list[Notice]
