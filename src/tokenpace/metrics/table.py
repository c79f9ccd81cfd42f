"""The table of metrics."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tokenpace.metrics.formulas import (
    Floats,
    completed,
    decode_tps,
    itl,
    latency,
    per_second,
    prefill_tps,
    total_s,
    tpot,
    ttft,
    wasted_share,
)
from tokenpace.records import Command, Trace, Trial

PER_REQUEST: dict[str, Callable[[Trace], Sequence[float] | Floats]] = {
    "ttft_ms": ttft,
    "tpot_ms": tpot,
    "itl_ms": itl,
    "latency_ms": latency,
}
PER_TRIAL: dict[str, Callable[[Trial], float | None]] = {
    "prefill_tps": prefill_tps,
    "decode_tps": decode_tps,
    "output_tps": per_second(lambda trace: trace.generated_tokens),
    "requests_per_s": per_second(lambda _: 1),
    "total_s": total_s,
    "peak_memory_bytes": lambda trial: trial.peak_memory_bytes,
    "wasted_share": wasted_share,
    "tokenize_tps": per_second(lambda trace: trace.prompt_tokens),
    "tokenize_mb_per_s": per_second(lambda trace: (trace.prompt_bytes or 0) / 1e6),
}


def pooled(name: str, trials: Iterable[Trial]) -> Floats:
    """A per-request metric's samples, in milliseconds."""
    seconds = array("d")
    for trace in (trace for trial in trials for trace in completed(trial)):
        seconds.frombytes(np.asarray(PER_REQUEST[name](trace), dtype=np.float64).tobytes())
    samples = np.frombuffer(seconds)  # in place from here on: a long load test has millions
    samples *= 1000
    return samples


def of_trial(name: str, trial: Trial) -> float | None:
    if name in PER_TRIAL:
        return PER_TRIAL[name](trial)
    samples = pooled(name, [trial])
    return float(np.median(samples, overwrite_input=True)) if len(samples) else None


def lower_is_faster(name: str) -> bool:
    return name in PER_REQUEST


@dataclass(frozen=True)
class MetricSet:
    reported: tuple[str, ...]
    judged: tuple[str, ...]  # these get verdicts, and decide when a case is precise enough


_SPEEDS = ("prefill_tps", "decode_tps", "output_tps")
_GENERATION = (*_SPEEDS, *PER_REQUEST, "requests_per_s", "total_s")
METRICS: dict[Command, MetricSet] = {
    "run": MetricSet((*_GENERATION, "peak_memory_bytes", "wasted_share"), _SPEEDS),
    "load": MetricSet(_GENERATION, (*_SPEEDS, "ttft_ms", "tpot_ms")),
    "tokenize": MetricSet(("tokenize_tps", "tokenize_mb_per_s", "total_s", "peak_memory_bytes"), ("tokenize_tps",)),
}
