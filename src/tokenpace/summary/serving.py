"""What only a load test has: failures by cause, service levels, and signs that a figure is not the server's."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

from tokenpace.metrics.failures import listed
from tokenpace.metrics.formulas import completed, total_s
from tokenpace.metrics.table import METRICS
from tokenpace.metrics.values import of_trial
from tokenpace.records import Case, ClientLag, Run, Trace, Trial
from tokenpace.stats.intervals import figure
from tokenpace.summary.schema import MetricValue, Row, ServiceLevel, Warning

_MOST_BUSY = 0.9
_REPEATED = (
    "The data set's prompts were sent more than once. A server with a prefix cache answers repeats sooner, and "
    "may not report it: switch its cache off, or use more rows."
)


def _meets(trace: Trace, limits: dict[str, float]) -> bool:
    formulas = [(METRICS[f"{name}_ms"].per_request, limit) for name, limit in limits.items()]
    return all(seconds <= limit for formula, limit in formulas if formula for seconds in formula(trace))


def service_metrics(trials: Sequence[Trial], limits: dict[str, float]) -> dict[str, MetricValue]:
    """A failed request misses every limit."""
    good = [sum(_meets(trace, limits) for trace in completed(trial)) for trial in trials] if limits else []
    rates = [count / (total_s(trial) or 1) for count, trial in zip(good, trials, strict=False)]
    share = sum(good) / sum(len(trial.traces) for trial in trials) if good else None
    goodput: Any = figure(rates)
    return {"goodput_per_s": goodput, "slo_share": MetricValue(value=share, low=None, high=None)}


def service_levels(run: Run, rows: Sequence[Row]) -> list[ServiceLevel]:
    """For each variant and size of request, the highest level of the sweep that met the limits."""
    found: dict[tuple[Any, ...], ServiceLevel] = {}
    limits, target = run.experiment.options["slo"], run.experiment.options["slo_target"]
    for row in rows:
        kind = "rate" if "rate" in row["case"] else "concurrency"
        sizes = {key: value for key, value in row["case"].items() if key != kind}
        best = found.setdefault(
            (row["variant"], kind, *sizes.values()),
            ServiceLevel(
                variant=row["variant"], case=sizes, kind=kind, target=target, highest=None, requests=None, limits=limits
            ),
        )
        is_met = row["status"] == "ok" and (row["metrics"]["slo_share"]["value"] or 0) >= target
        if is_met and row["case"][kind] > (best["highest"] or 0):
            best["highest"] = row["case"][kind]
            best["requests"] = sum(len(trial.traces) for trial in run.trials(row["variant"], Case(**row["case"])))
    return list(found.values())


def _lag(trial: Trial) -> Any:
    names = ("client_lag_mean_s", "client_lag_p99_s", "client_cores")
    return ClientLag(*(trial.readings[name] for name in names)) if trial.readings.keys() >= set(names) else None


def _is_saturated(trial: Trial) -> bool:
    if not _lag(trial) or (ttft_ms := of_trial("ttft_ms", trial)) is None:
        return False
    lag, ttft = _lag(trial), ttft_ms / 1000
    return bool(lag.busy > _MOST_BUSY or lag.mean > max(0.001, 0.01 * ttft) or lag.p99 > max(0.005, 0.1 * ttft))


def serving_warnings(run: Run, rows: Sequence[Row]) -> list[Warning]:
    if run.experiment.command != "load":
        return []
    warnings = []
    for variant in run.experiment.variants:
        trials = [trial for case in run.experiment.cases for trial in run.trials(variant.name, case)]
        found = _stream_problems([trace for trial in trials for trace in completed(trial)]) | _saturation(trials)
        if 0 < run.experiment.options.get("dataset_rows", 0) < run.requests_sent(variant.name):
            found.setdefault("cached_prompt", _REPEATED)
        tolerated = Counter[str]()
        for row in rows:
            tolerated.update(row["failures"] if row["status"] == "ok" and row["variant"] == variant.name else {})
        if tolerated:
            found["requests_failed"] = f"Some requests failed, and are in no figure ({listed(dict(tolerated))})."
        prefix = f"{variant.name}: " if len(run.experiment.variants) > 1 else ""
        warnings += [Warning(code=code, message=prefix + message) for code, message in found.items()]
    return warnings


def _saturation(trials: Sequence[Trial]) -> dict[str, str]:
    late = [(_lag(trial), trial.case) for trial in trials if _lag(trial) and _is_saturated(trial)]
    if not late:
        return {}
    lag, case = max(late, key=lambda one: one[0].p99)
    message = (
        f"In {len(late)} of {len(trials)} trials the client fell behind, so the server may be faster than shown: at "
        f"{case} it stamped tokens {lag.mean * 1000:.1f} ms late on average and {lag.p99 * 1000:.0f} ms at p99, and "
        f"used {lag.busy:.0%} of a core. Give it a core of its own, or lower the load."
    )
    return {"client_saturated": message}


def _stream_problems(traces: Sequence[Trace]) -> dict[str, str]:
    found = {}
    if estimated := sum(bool(trace.estimated) for trace in traces):
        found["estimated_tokens"] = (
            f"The server gave no token counts for {estimated:,} of {len(traces):,} requests. Theirs come from the "
            "tokenizer or, without one (see --tokenizer), from counting chunks and words."
        )
    if short := [trace for trace in traces if trace.generated_tokens < (trace.asked_tokens or 0)]:
        found["short_output"] = (
            f"{len(short):,} of {len(traces):,} answers were shorter than asked (a median of "
            f"{median(trace.generated_tokens for trace in short):g} tokens): the server ignores ignore_eos, or its "
            "context is full. The figures count what came."
        )
    if cut := [trace for trace in traces if trace.prompt_tokens < 0.97 * (trace.least_prompt_tokens or 0) - 1]:
        found["truncated_prompt"] = (
            f"The server counted fewer tokens than were sent in {len(cut):,} of {len(traces):,} prompts, such as "
            f"{cut[0].prompt_tokens:,} of {cut[0].least_prompt_tokens:,}: raise its context, or check --tokenizer."
        )
    if cached := sum(trace.cached_tokens or 0 for trace in traces):
        share = cached / max(cached, sum(trace.prompt_tokens for trace in traces))
        found["cached_prompt"] = (
            f"The server took {share:.1%} of prompt tokens from its cache (a chat template's opening is the same "
            "every time), which flatters TTFT and prefill. Switch the cache off to measure all of a prompt "
            "(llama-server: --set body.cache_prompt=false)."
        )
    return found
