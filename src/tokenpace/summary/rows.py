"""One row of the summary: a variant's figures in one case."""

from dataclasses import asdict
from statistics import median
from typing import cast

from tokenpace.metrics.deviations import work_done
from tokenpace.metrics.failures import failed_requests, row_failure
from tokenpace.metrics.formulas import completed, finished
from tokenpace.metrics.requests import median_count
from tokenpace.metrics.table import METRICS, Metric, reported
from tokenpace.metrics.values import pooled, values
from tokenpace.records import Case, Loaded, Run, Trial, Variant
from tokenpace.stats.intervals import figure
from tokenpace.summary import energy, footprint, prices, roofline
from tokenpace.summary.schema import Hardware, MetricValue, Row, RowDeviation, VariantInfo
from tokenpace.summary.traffic.rows import add_traffic


def variant_info(run: Run, variant: Variant) -> VariantInfo:
    loaded = run.loaded.get(variant.name, Loaded(variant.settings))
    info = VariantInfo(
        name=variant.name,
        settings=loaded.settings,
        libraries=loaded.libraries,
        load_s=loaded.load_s,
        weights_bytes=loaded.weights_bytes,
        context_tokens=loaded.context_tokens,
        limits=asdict(run.limits[variant.name]) if variant.name in run.limits else None,
    )
    if loaded.gpus is not None:
        info["gpus"] = loaded.gpus
    return info


def all_rows(run: Run) -> list[Row]:
    """A row for each variant and case that the run reached."""
    experiment = run.experiment
    sweeps_batches = len({case.batch_size for case in experiment.cases}) > 1
    return [
        _row(run, variant, case, sweeps_batches)
        for case in experiment.cases
        for variant in experiment.variants
        if run.shown_trials(variant.name, case) or _has_failed(run, variant.name, case)
    ]


def _has_failed(run: Run, variant: str, case: Case) -> bool:
    """A variant that never loaded has failed in each planned case, but not in the other variants' probes."""
    failure = run.failure(variant, case)
    return bool(failure and (failure.case or case in run.header.experiment.case_numbers))


def _row(run: Run, variant: Variant, case: Case, sweeps_batches: bool) -> Row:
    name = variant.name
    trials, failure = run.shown_trials(name, case), row_failure(run, name, case)
    metrics = {metric.name: _metric_value(metric, trials) for metric in reported(run.experiment.command)}
    loaded = run.loaded.get(name, Loaded(variant.settings))
    # The trial with the most failures, so that the counts cannot hide any.
    shown = max(trials, key=lambda trial: len(finished(trial)) - len(completed(trial)), default=None)
    compilations = [one.seconds for one in run.compilations if (one.variant, one.case) == (name, case)]
    found = Row(
        variant=name,
        settings=loaded.settings,
        case=case.sizes(),
        status=failure.status if failure else "ok",
        message=failure.message if failure else None,
        trials=len(run.trials(name, case)),
        memory_kind=loaded.memory_kind,
        rank_peak_bytes=_rank_peaks(trials),
        counts=_counts(shown),
        failures=failed_requests(trials),
        lengths={key: _spread(shown, key) for key in ("prompt_tokens", "generated_tokens")},
        deviations=[
            RowDeviation(kind=one.kind, planned=round(one.planned, 2), actual=round(one.actual, 2))
            for one in work_done(run, name, case).deviations
        ],
        compile_s=sum(compilations) / len({trial.round for trial in trials} or {0}) if compilations else None,
        metrics=metrics,
    )
    if placed := run.placed.get(case):
        gpu, gpu_ids = (None, []) if loaded.is_on_cpu else (placed.gpu, placed.gpu_ids)
        found["hardware"] = Hardware(node=placed.node, cpu=run.environment["cpu"], gpu=gpu, gpu_ids=gpu_ids)
    if "slo_share" in metrics:
        add_traffic(found, run, case, trials)
    if "bandwidth_use" in metrics:
        roof = roofline.roofline(run, name, case)
        metrics |= roofline.uses(roof)
        found["limit"] = roofline.limit(roof, sweeps_batches)
        found["memory"] = footprint.split(loaded, shown, metrics["peak_memory_bytes"]["value"])
    if "joules_per_token" in metrics:
        found["energy"] = energy.coverage(loaded, trials)
        if found["energy"]["reason"]:
            metrics |= {name: _metric_value(METRICS[name], []) for name in ("joules_per_token", "power_w")}
    if prices.METRIC in metrics:
        metrics[prices.METRIC] = prices.row_cost(found)
    return found


def _rank_peaks(trials: list[Trial]) -> list[float] | None:
    """Each rank's median peak of memory."""
    peaks = ([int(part.get("peak_memory_bytes", 0)) for part in trial.part_readings or ()] for trial in trials)
    return [median(rank) for rank in zip(*(one for one in peaks if one and all(one)), strict=False)] or None


def _counts(trial: Trial | None) -> dict[str, int | None]:
    if not trial:
        return dict.fromkeys(("requests", "failed", "prompt_tokens", "generated_tokens"))
    traces = completed(trial)
    return {
        "requests": len(finished(trial)),
        "failed": len(finished(trial)) - len(traces),
        "prompt_tokens": int(traces.prompt_tokens.sum()),
        "generated_tokens": int(traces.generated_tokens.sum()),
    }


def _spread(trial: Trial | None, key: str) -> dict[str, float] | None:
    if not (trial and (traces := completed(trial))):
        return None
    lengths = getattr(traces, key)
    return {"min": int(lengths.min()), "median": median_count(lengths), "max": int(lengths.max())}


def _metric_value(metric: Metric, trials: list[Trial]) -> MetricValue:
    found = cast(MetricValue, figure(values(metric.name, trials)))
    if metric.per_request:
        samples = pooled(metric.name, trials)

        def percentile(rank: int, least: int) -> float | None:
            return samples.percentile(rank) if len(samples) >= least else None

        # The 99th percentile of fewer than 100 samples is only their maximum under another name.
        found["mean"] = samples.mean() if samples else None
        found["p50"], found["p90"], found["p99"] = percentile(50, 1), percentile(90, 10), percentile(99, 100)
    return found
