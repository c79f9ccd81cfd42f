"""The table of metrics. The JSON, tables, charts, verdicts and a report's definitions all follow from it."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenpace.metrics import formulas
from tokenpace.metrics.deviations import Kind
from tokenpace.metrics.requests import Requests
from tokenpace.records import CommandName, Trial

Commands = tuple[CommandName, ...]
_RUN: Commands = ("run", "profile", "tune")
_LOAD: Commands = ("load",)
_TOKENIZE: Commands = ("tokenize",)
_GENERATING = _RUN + _LOAD
# The amounts of work that a figure depends on. Decoding tolerates answers that end at different places.
_DECODING: tuple[Kind, ...] = ("prompt_tokens", "concurrency", "batch_size", "rows")
_FIRST_TOKEN: tuple[Kind, ...] = (*_DECODING, "cached_tokens")
WHOLE_REQUESTS: tuple[Kind, ...] = (*_FIRST_TOKEN, "generated_tokens")


@dataclass(frozen=True)
class Metric:
    """One figure of a row. With neither formula it needs more than a trial, and `summary/rows.py` fills it in."""

    name: str  # in the JSON
    label: str
    unit: str
    definition: str
    reported_by: Commands
    per_trial: Callable[[Trial], float | None] | None = None
    per_request: Callable[[Requests], formulas.Floats] | None = None  # in seconds, with NaN for no sample
    lower_is_better: bool = False
    column_in: Commands = ()  # the commands that show it in their main table
    judged_by: Commands = ()  # the commands that give it a verdict, and stop once it is precise enough
    phase: str | None = None  # "prefill" or "decode", if it times only that part of a request
    depends_on: tuple[Kind, ...] = ()  # Two rows that differ in one of these amounts get no verdict on it.
    charted_against: tuple[str, ...] = ()  # the fields of a case that may be its chart's x axis
    steady_form_of: str | None = None  # the metric of which this is the steady-state version


# fmt: off
_TABLE = (
    Metric(
        "prefill_tps", "prefill", "tok/s",
        "prompt tokens that were computed, over the time that some request was waiting for its first token",
        _GENERATING, per_trial=formulas.prefill_tps, column_in=_RUN, judged_by=_GENERATING,
        phase="prefill", depends_on=(*_FIRST_TOKEN, "computed_tokens"), charted_against=("batch_size", "prompt_tokens"),
    ),
    Metric(
        "decode_tps", "decode", "tok/s",
        "tokens after the first, over the time that some request was decoding; for the whole batch",
        _GENERATING, per_trial=formulas.decode_tps, column_in=_RUN, judged_by=_GENERATING,
        phase="decode", depends_on=_DECODING, charted_against=("batch_size", "prompt_tokens", "generation_tokens"),
    ),
    Metric(
        "output_tps", "output", "tok/s", "generated tokens, over the trial's duration",
        _GENERATING, per_trial=formulas.per_second(lambda requests: requests.generated_tokens.sum()),
        column_in=_GENERATING, judged_by=_GENERATING, depends_on=WHOLE_REQUESTS,
        charted_against=("batch_size", "prompt_tokens", "concurrency", "rate"),
    ),
    Metric(
        "tokens_per_step", "yield", "tok/step",
        "with speculative decoding, the tokens that a request gains from each step after its first",
        _RUN, per_trial=formulas.tokens_per_step, column_in=_RUN,
    ),
    Metric(
        "acceptance_rate", "drafts accepted", "share", "of drafted tokens, those that the model accepted",
        _RUN, per_trial=formulas.acceptance_rate, column_in=_RUN,
    ),
    Metric(
        "tokenize_tps", "tokenize", "tok/s", "tokens encoded, over the trial's duration",
        _TOKENIZE, per_trial=formulas.per_second(lambda requests: requests.prompt_tokens.sum()),
        column_in=_TOKENIZE, judged_by=_TOKENIZE, charted_against=("batch_size", "prompt_tokens"),
    ),
    Metric(
        "tokenize_mb_per_s", "text", "MB/s", "millions of UTF-8 bytes encoded, over the trial's duration",
        _TOKENIZE, per_trial=formulas.per_second(lambda requests: requests.prompt_bytes.sum() / 1e6),
        column_in=_TOKENIZE,
    ),
    Metric(
        "ttft_ms", "TTFT", "ms", "from a request's start to its first token",
        _GENERATING, per_request=formulas.ttft, lower_is_better=True, column_in=_GENERATING, judged_by=_LOAD,
        phase="prefill", depends_on=_FIRST_TOKEN,
    ),
    Metric(
        "tpot_ms", "TPOT", "ms", "from a request's first token to its last, over the tokens after the first",
        _GENERATING, per_request=formulas.tpot, lower_is_better=True, column_in=_LOAD, judged_by=_LOAD,
        phase="decode", depends_on=_DECODING,
    ),
    Metric(
        "itl_ms", "ITL", "ms", "the gaps between a request's tokens",
        _GENERATING, per_request=formulas.itl, lower_is_better=True, phase="decode",
    ),
    Metric(
        "latency_ms", "latency", "ms", "from a request's start to its last token",
        _GENERATING, per_request=formulas.latency, lower_is_better=True,
    ),
    Metric(
        "requests_per_s", "requests", "/s", "completed requests, over the trial's duration",
        _GENERATING, per_trial=formulas.per_second(len), column_in=_LOAD,
    ),
    Metric(
        "total_s", "time", "s", "the trial's duration, from its first start to its last token",
        _GENERATING + _TOKENIZE, per_trial=formulas.total_s, lower_is_better=True, column_in=_TOKENIZE,
    ),
    Metric(
        "peak_memory_bytes", "peak memory", "bytes", "the peak within a trial, of that variant alone",
        _RUN + _TOKENIZE, per_trial=lambda trial: trial.readings.get("peak_memory_bytes"),
        lower_is_better=True, column_in=_RUN,
    ),
    Metric(
        "dollars_per_million_tokens", "cost", "$/M tok",
        "the price of the time that a million generated tokens take, with their prompts", _GENERATING,
        lower_is_better=True, column_in=_GENERATING,
    ),
    Metric(
        "joules_per_token", "energy", "J/tok", "the whole device's energy during a trial, over its generated tokens",
        _RUN, per_trial=formulas.joules_per_token, lower_is_better=True, column_in=_RUN,
    ),
    Metric(
        "power_w", "power", "W", "the whole device's energy during a trial, over the time that took",
        _RUN, per_trial=formulas.power_w, lower_is_better=True,
    ),
    Metric(
        "wasted_share", "wasted slots", "share",
        "of a static batch's token slots, those spent on padding or finished requests",
        _RUN, per_trial=formulas.wasted_share, lower_is_better=True,
    ),
    Metric(
        "goodput_per_s", "good", "req/s", "requests within the SLO, over the trial's duration", _LOAD, column_in=_LOAD,
    ),
    Metric("slo_share", "within SLO", "share", "requests within the SLO, over all requests", _LOAD, column_in=_LOAD),
    Metric(
        "steady_tps", "steady output", "tok/s", "generated tokens a second, with ramp-up and drain left out",
        _LOAD, column_in=_LOAD, charted_against=("concurrency", "rate", "speed"), steady_form_of="output_tps",
    ),
    Metric(
        "steady_requests_per_s", "steady requests", "/s",
        "completed requests a second, with ramp-up and drain left out",
        _LOAD, column_in=_LOAD, steady_form_of="requests_per_s",
    ),
    Metric(
        "cache_hit_share", "cache hits", "share",
        "of prompt tokens, those that the server took from its prefix cache", _LOAD, column_in=_LOAD,
    ),
    Metric(
        "bandwidth_use", "bandwidth use", "share",
        "the bytes that decoding must read each second, over the device's measured best", _RUN,
    ),
    Metric(
        "compute_use", "compute use", "share",
        "the operations that prefill must do each second, over the device's measured best", _RUN,
    ),
)
# fmt: on
METRICS = {metric.name: metric for metric in _TABLE}


def reported(command: CommandName) -> list[Metric]:
    return [metric for metric in METRICS.values() if command in metric.reported_by]


def judged(command: CommandName, generation_tokens: int | None) -> list[Metric]:
    """Return the metrics that get a verdict at this generation length. A one-token answer has no decode metrics."""
    found = [metric for metric in METRICS.values() if command in metric.judged_by]
    return [metric for metric in found if metric.phase != "decode" or generation_tokens != 1]
