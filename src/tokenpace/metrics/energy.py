"""The formulas of the energy metrics. A trial has these readings only if a counter gave them."""

from tokenpace.metrics.formulas import completed
from tokenpace.records import Trial


def joules_per_token(trial: Trial) -> float | None:
    joules, tokens = trial.readings.get("energy_j"), sum(trace.generated_tokens for trace in completed(trial))
    return joules / tokens if joules and tokens else None


def power_w(trial: Trial) -> float | None:
    joules, seconds = trial.readings.get("energy_j"), trial.readings.get("energy_s")
    return joules / seconds if joules and seconds else None
