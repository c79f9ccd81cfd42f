"""Summarises what only a load test has: service levels, and warnings about the streams."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from tokenpace.commands import COMMANDS
from tokenpace.metrics.formulas import completed, total_s
from tokenpace.metrics.table import METRICS
from tokenpace.records import Case, Notice, Run, Trace, Trial, notice
from tokenpace.stats.intervals import figure
from tokenpace.summary.schema import MetricValue, Row, ServiceLevel

_MOST_BUSY = 0.9


def _meets(trace: Trace, limits: dict[str, float]) -> bool:
    """Return whether a request met every limit. A limit that its delivery made unmeasurable is missed."""
    for name, limit in limits.items():
        formula = METRICS[f"{name}_ms"].per_request
        samples = formula(trace) if formula else []
        if any(seconds > limit for seconds in samples) or (trace.delivery and not len(samples)):
            return False
    return True


def service_metrics(trials: Sequence[Trial], limits: dict[str, float]) -> dict[str, MetricValue]:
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


def _is_saturated(trial: Trial) -> bool:
    """Return whether the client fell far enough behind to move the trial's figures."""
    if not (traces := completed(trial)):
        return False
    ttft = median(trace.ticks[0] - trace.start for trace in traces)
    limits = {
        "client_cores": _MOST_BUSY,
        "client_lag_mean_s": max(0.001, 0.01 * ttft),
        "client_lag_p99_s": max(0.005, 0.1 * ttft),
    }
    return any(trial.readings.get(name, 0) > limit for name, limit in limits.items())


def serving_notices(run: Run, rows: Sequence[Row]) -> list[Notice]:
    """Return a load test's warnings, one of each code for each variant."""
    if not COMMANDS[run.experiment.command].measures_a_server:
        return []
    notices = []
    for name in run.experiment.names:
        trials = [trial for case in run.experiment.cases for trial in run.trials(name, case)]
        found = [*_trace_problems([trace for trial in trials for trace in completed(trial)]), *_saturation(trials)]
        has_repeats = 0 < run.experiment.options.get("dataset_rows", 0) < run.requests_sent(name)
        if has_repeats and all(one.code != "cached_prompt" for one in found):
            found.append(notice("cached_prompt.repeated"))
        tolerated = Counter[str]()
        for row in rows:
            if row["status"] == "ok" and row["variant"] == name:
                tolerated.update(row["failures"])
        if tolerated:
            found.append(notice("requests_failed", causes=dict(tolerated)))
        notices += [replace(one, variant=name) for one in found]
    return notices


def _saturation(trials: Sequence[Trial]) -> Iterator[Notice]:
    """Warn if the client was the bottleneck in some trials."""
    if late := list(filter(_is_saturated, trials)):
        worst = max(late, key=lambda trial: trial.readings.get("client_lag_p99_s", 0))
        yield notice("client_saturated", late=len(late), trials=len(trials), case=str(worst.case), **worst.readings)


def _trace_problems(traces: Sequence[Trace]) -> Iterator[Notice]:
    """Warn of answers that were not streamed as they were generated, and of counts that show less work than asked."""
    deliveries, total = Counter(trace.delivery for trace in traces), len(traces)
    if deliveries["buffered"]:
        yield notice("buffered_stream", count=deliveries["buffered"], total=total)
    if deliveries["hidden"]:
        yield notice("hidden_output", count=deliveries["hidden"], total=total)
    if estimated := sum(bool(trace.estimated) for trace in traces):
        yield notice("estimated_tokens.no_usage", count=estimated, total=total)
    if short := [trace.generated_tokens for trace in traces if trace.generated_tokens < (trace.asked_tokens or 0)]:
        yield notice("short_output", count=len(short), total=total, median=median(short))
    if cut := [trace for trace in traces if trace.prompt_tokens < 0.97 * (trace.least_prompt_tokens or 0) - 1]:
        example = {"counted": cut[0].prompt_tokens, "sent": cut[0].least_prompt_tokens}
        yield notice("truncated_prompt", count=len(cut), total=total, **example)
    if cached := sum(trace.cached_tokens or 0 for trace in traces):
        yield notice("cached_prompt", share=cached / max(cached, sum(trace.prompt_tokens for trace in traces)))
