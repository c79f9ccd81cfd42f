"""One row of the summary: a variant's figures in one case."""

from dataclasses import asdict
from statistics import median
from typing import cast

import numpy as np

from tokenpace.metrics.formulas import completed
from tokenpace.metrics.table import PER_REQUEST, pooled
from tokenpace.records import Case, Failure, Loaded, Run, Trial, Variant
from tokenpace.stats.intervals import figure
from tokenpace.stats.samples import Samples
from tokenpace.summary import footprint, roofline, serving
from tokenpace.summary.schema import Metric, Row, VariantInfo


def variant_info(run: Run, variant: Variant) -> VariantInfo:
    loaded = run.loaded.get(variant.name, Loaded(variant.settings))
    return VariantInfo(
        name=variant.name,
        settings=loaded.settings,
        libraries=loaded.libraries,
        load_s=loaded.load_s,
        weights_bytes=loaded.weights_bytes,
        context_tokens=loaded.context_tokens,
        limits=asdict(run.limits[variant.name]) if variant.name in run.limits else None,
    )


def row(samples: Samples, variant: Variant, case: Case) -> Row | None:
    """None if the run never reached it."""
    run, name = samples.run, variant.name
    trials, failure = run.trials(name, case), run.failure(name, case)
    if not (trials or failure):
        return None
    if not failure and (excess := serving.excess_failures(run, name, case)):
        failure = Failure(name, case, "error", excess)
    metrics = {metric: _metric(samples, name, case, metric) for metric in samples.metrics.reported}
    if run.header.command == "load":
        metrics |= serving.service_metrics(trials, run.header.plan.get("slo", {}))
    loaded = run.loaded.get(name, Loaded(variant.settings))
    # The trial with the most failures, so that the counts cannot hide any.
    shown = max(trials, key=lambda trial: len(trial.traces) - len(completed(trial)), default=None)
    compilations = [one.seconds for one in run.compilations if (one.variant, one.case) == (name, case)]
    found = Row(
        variant=name,
        settings=loaded.settings,
        case=case.sizes(),
        status=failure.status if failure else "ok",
        message=failure.message if failure else None,
        trials=len(trials),
        memory_kind=loaded.memory_kind,
        rank_peak_bytes=_rank_peaks(trials),
        counts=_counts(shown),
        failures=serving.failures(trials),
        lengths={key: _spread(shown, key) for key in ("prompt_tokens", "generated_tokens")},
        compile_s=sum(compilations) / len({trial.round for trial in trials} or {0}) if compilations else None,
        metrics=metrics,
    )
    if run.header.command == "run":
        roof = roofline.roofline(run, name, case)
        metrics |= roofline.uses(roof)
        found["limit"] = roofline.limit(roof, samples.sweeps_batches)
        found["memory"] = footprint.split(loaded, shown, metrics["peak_memory_bytes"]["value"])
    return found


def _rank_peaks(trials: list[Trial]) -> list[float] | None:
    ranks = zip(*(trial.rank_peaks for trial in trials if trial.rank_peaks and all(trial.rank_peaks)), strict=False)
    return [median(peaks) for peaks in ranks] or None


def _counts(trial: Trial | None) -> dict[str, int | None]:
    if not trial:
        return dict.fromkeys(("requests", "failed", "prompt_tokens", "generated_tokens"))
    traces = completed(trial)
    return {
        "requests": len(trial.traces),
        "failed": len(trial.traces) - len(traces),
        "prompt_tokens": sum(trace.prompt_tokens for trace in traces),
        "generated_tokens": sum(trace.generated_tokens for trace in traces),
    }


def _spread(trial: Trial | None, key: str) -> dict[str, float] | None:
    lengths = [getattr(trace, key) for trace in completed(trial)] if trial else []
    return {"min": min(lengths), "median": median(lengths), "max": max(lengths)} if lengths else None


def _metric(samples: Samples, variant: str, case: Case, name: str) -> Metric:
    metric = cast(Metric, figure(samples.values(variant, case, name)))
    if name in PER_REQUEST:
        values = pooled(name, samples.run.trials(variant, case))

        def percentile(rank: int, least: int) -> float | None:
            return float(np.percentile(values, rank, overwrite_input=True)) if len(values) >= least else None

        # The 99th percentile of fewer than 100 samples is only their maximum under another name.
        metric["mean"] = float(np.mean(values)) if len(values) else None
        metric["p50"], metric["p90"], metric["p99"] = percentile(50, 1), percentile(90, 10), percentile(99, 100)
    return metric
