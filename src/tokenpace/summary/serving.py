"""Summarises what only a load test has: failures by cause, service levels, and warnings about the streams."""

from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

from tokenpace.metrics.failures import listed
from tokenpace.metrics.formulas import completed, total_s
from tokenpace.metrics.table import PER_REQUEST
from tokenpace.records import Case, Run, Trace, Trial
from tokenpace.stats.intervals import figure
from tokenpace.summary.schema import MetricValue, Row, ServiceLevel, Warning

_MOST_BUSY = 0.9
_REPEATED = (
    "The data set's prompts were sent more than once. A server with a prefix cache answers repeats sooner, and "
    "may not report it: switch its cache off, or use more rows."
)


def failures(trials: Iterable[Trial]) -> dict[str, int]:
    """Count failed requests by cause, the commonest first."""
    causes = Counter(trace.error.partition(":")[0] for trial in trials for trace in trial.traces if trace.error)
    return dict(causes.most_common())


def excess_failures(run: Run, variant: str, case: Case) -> str | None:
    """Return a message if too many requests failed for the row to stand."""
    trials = run.trials(variant, case)
    causes, sent = failures(trials), sum(len(trial.traces) for trial in trials)
    failed = sum(causes.values())
    if not failed or (failed < sent and failed <= run.header.plan.get("max_error_rate", 0) * sent):
        return None
    first = next(trace.error for trial in trials for trace in trial.traces if trace.error)
    return f"{failed:,} of {sent:,} requests failed ({_listed(causes)}). The first was {first}"


def _listed(causes: dict[str, int]) -> str:
    return ", ".join(f"{cause}: {count:,}" for cause, count in causes.items())


def _meets(trace: Trace, limits: dict[str, float]) -> bool:
    """Return whether a request met every limit. A limit that its delivery made unmeasurable is missed."""
    for name, limit in limits.items():
        samples = PER_REQUEST[f"{name}_ms"](trace)
        if any(seconds > limit for seconds in samples) or (trace.delivery and not len(samples)):
            return False
    return True


def service_metrics(trials: Sequence[Trial], limits: dict[str, float]) -> dict[str, Metric]:
    """Return the rate and the share of requests that met every limit. A failed request misses them all."""
    good = [sum(_meets(trace, limits) for trace in completed(trial)) for trial in trials] if limits else []
    rates = [count / (total_s(trial) or 1) for count, trial in zip(good, trials, strict=False)]
    share = sum(good) / sum(len(trial.traces) for trial in trials) if good else None
    goodput: Any = figure(rates)
    return {"goodput_per_s": goodput, "slo_share": MetricValue(value=share, low=None, high=None)}


def service_levels(run: Run, rows: Sequence[Row]) -> list[ServiceLevel]:
    """Return, for each variant and size of request, the highest level of the sweep that met the limits."""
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
    """Return whether the client fell far enough behind to move the trial's figures."""
    if not trial.lag or not (traces := completed(trial)):
        return False
    lag, ttft = trial.lag, median(trace.ticks[0] - trace.start for trace in traces)
    return lag.busy > _MOST_BUSY or lag.mean > max(0.001, 0.01 * ttft) or lag.p99 > max(0.005, 0.1 * ttft)


def serving_warnings(run: Run, rows: Sequence[Row]) -> list[Warning]:
    """Return a load test's warnings, one of each kind for each variant."""
    if run.header.command != "load":
        return []
    warnings = []
    for variant in run.header.variants:
        trials = [trial for case in run.header.cases for trial in run.trials(variant.name, case)]
        traces = [trace for trial in trials for trace in completed(trial)]
        found = _delivery_problems(traces) | _count_problems(traces) | _saturation(trials)
        if 0 < run.header.plan.get("dataset_rows", 0) < run.requests_sent(variant.name):
            found.setdefault("cached_prompt", _REPEATED)
        tolerated = Counter[str]()
        for row in rows:
            if row["status"] == "ok" and row["variant"] == variant.name:
                tolerated.update(row["failures"])
        if tolerated:
            found["requests_failed"] = f"Some requests failed, and are in no figure ({listed(dict(tolerated))})."
        prefix = f"{variant.name}: " if len(run.experiment.variants) > 1 else ""
        warnings += [Warning(code=code, message=prefix + message) for code, message in found.items()]
    return warnings


def _saturation(trials: Sequence[Trial]) -> dict[str, str]:
    """Return the warning, by its code, that the client was the bottleneck in some trials."""
    late = [(trial.lag, trial.case) for trial in trials if trial.lag and _is_saturated(trial)]
    if not late:
        return {}
    lag, case = max(late, key=lambda one: one[0].p99)
    message = (
        f"In {len(late)} of {len(trials)} trials the client fell behind, so the server may be faster than shown: at "
        f"{case} it stamped tokens {lag.mean * 1000:.1f} ms late on average and {lag.p99 * 1000:.0f} ms at p99, and "
        f"used {lag.busy:.0%} of a core. Give it a core of its own, or lower the load."
    )
    return {"client_saturated": message}


def _delivery_problems(traces: Sequence[Trace]) -> dict[str, str]:
    """Return warnings, by code, of answers that were not streamed as they were generated."""
    found = {}
    deliveries = Counter(trace.delivery for trace in traces)
    if buffered := deliveries["buffered"]:
        found["buffered_stream"] = (
            f"{buffered:,} of {len(traces):,} answers came in one chunk or one burst. Their TTFT is the wait for the "
            "whole answer, not the model's. They have no TPOT, prefill or decode speed, and miss any TPOT limit. "
            "Switch off buffering in the server or its proxy (nginx: proxy_buffering off). If only a few are affected, "
            "the server or the client may have stalled."
        )
    if hidden := deliveries["hidden"]:
        found["hidden_output"] = (
            f"{hidden:,} of {len(traces):,} answers had tokens but no text, as when all go on hidden reasoning. They "
            "count in latency and throughput, but have no TTFT or TPOT, and miss any limit on those. Raise -g."
        )
    return found


def _count_problems(traces: Sequence[Trace]) -> dict[str, str]:
    """Return warnings, by code, of token counts that are estimated or show less work than was asked for."""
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
