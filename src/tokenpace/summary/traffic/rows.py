"""The parts of a row that only a load test has."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import ceil
from typing import Any, cast

import numpy as np

from tokenpace.metrics import formulas
from tokenpace.metrics.formulas import completed, finished, total_s
from tokenpace.metrics.requests import Requests, median_count
from tokenpace.metrics.slo import EVERY_LIMIT, Judgement, Slo, judge
from tokenpace.metrics.steady import is_overloaded, steady_state
from tokenpace.metrics.table import METRICS
from tokenpace.metrics.values import values
from tokenpace.records import Case, Run, Trial
from tokenpace.stats.intervals import Figure, figure
from tokenpace.stats.sections import around
from tokenpace.summary.schema import MetricValue, Row
from tokenpace.summary.schema.traffic import ServerState, SloResult, TurnFigures

_ENOUGH_TRIALS = 6  # for an interval from the trials alone
_SECTIONS = 8
_LEAST_SECTION = 2  # requests


def add_traffic(row: Row, run: Run, case: Case, trials: Sequence[Trial]) -> None:
    """Fill in a row's steady figures, its cache hits, and how it did against the SLO."""
    groups = list(map(completed, trials))
    metrics = cast(dict[str, Any], row["metrics"])
    server, slo = _server_state(trials), Slo.of(run.experiment)
    hits = formulas.cache_hit_share(groups)
    metrics["cache_hit_share"] = _bare(server["prefix_hit_share"] if hits is None and server else hits)
    metrics |= _steady_figures(trials, run.experiment.options.get("think_time", 0))
    metrics |= _goodput(trials, slo)
    if 0 < len(trials) < _ENOUGH_TRIALS:
        _narrow_intervals(row["metrics"], trials)
    row["partial"] = any(trial.partial for trial in trials)
    row["queue_growing"] = None if case.concurrency or not trials else is_overloaded(trials)
    row["shared_share"] = _shared_share(groups)
    row["turns"] = _by_turn(trials)
    row["server"] = server
    if run.experiment.options.get("ray"):
        errors = [1000 * trial.readings["clock_error_s"] for trial in trials if "clock_error_s" in trial.readings]
        row["clock_error_ms"] = max(errors, default=None)
    row["slo"] = _slo_result(slo, found, trials) if slo and (found := judge(run, row["variant"], case)) else None


def _slo_result(slo: Slo, found: Judgement, trials: Sequence[Trial]) -> SloResult:
    return SloResult(
        met=found.is_met,
        confirmed=found.is_confirmed,
        limited_by=found.limited_by,
        requests=found.requests,
        within=found.within,
        percentiles_ms={name: slo.percentile_ms(name, trials) for name in slo.limits if "." in name},
        without_tpot=found.held_back,
    )


def _bare(value: float | None) -> Figure:
    return Figure(value=value, low=None, high=None)


def _steady_figures(trials: Sequence[Trial], think_time: float) -> dict[str, Figure]:
    if not (steady := steady_state(trials, think_time)):
        return {"steady_tps": _bare(None), "steady_requests_per_s": _bare(None)}

    def estimate(value: float, stretches: list[float]) -> Figure:
        found = around(value, stretches)
        if steady.shortfall:
            return found | {"low": (found["low"] or value) * (1 - steady.shortfall), "high": found["high"] or value}
        return found

    return {
        "steady_tps": estimate(steady.tokens_per_s, steady.token_rates),
        "steady_requests_per_s": estimate(steady.requests_per_s, steady.request_rates),
    }


def _goodput(trials: Sequence[Trial], slo: Slo | None) -> dict[str, Figure]:
    """The rate and the share of requests that met every limit on each request."""
    if not (slo and trials and EVERY_LIMIT in slo.allowed()):
        return {"goodput_per_s": _bare(None), "slo_share": _bare(None)}
    good = [len(finished(trial)) - slo.misses(finished(trial))[EVERY_LIMIT] for trial in trials]
    rates = [count / (total_s(trial) or 1) for count, trial in zip(good, trials, strict=True) if not trial.partial]
    return {"goodput_per_s": figure(rates), "slo_share": _bare(sum(good) / sum(len(finished(one)) for one in trials))}


def _narrow_intervals(metrics: dict[str, MetricValue], trials: Sequence[Trial]) -> None:
    """Replace the intervals from a few trials with ones from sections of their requests."""
    sections = [section for trial in trials for section in _sections(trial, ceil(_SECTIONS / len(trials)))]
    if len(sections) <= len(trials):
        return
    for name, found in metrics.items():
        metric = METRICS[name]
        # In an open loop, a section's totals mostly follow how its arrivals happened to fall.
        applies = metric.per_request or (metric.per_trial and trials[0].case.concurrency)
        if applies and found["value"] and len(parts := values(name, sections)) > len(trials):
            interval = around(found["value"], parts)
            found["low"], found["high"] = interval["low"], interval["high"]


def _sections(trial: Trial, most: int) -> list[Trial]:
    """Cut a trial into equal runs of requests, each of whole waves of as many as were under way together."""
    traces = completed(trial).by_start()
    if not traces:
        return []
    under_way = float(formulas.latency(traces).sum()) / (total_s(trial) or 1)
    wave = max(_LEAST_SECTION, trial.case.concurrency or round(under_way))
    waves = len(traces) // wave
    size = wave * ceil(waves / most) if waves < 4 * most else wave * (waves // most)
    cuts = range(0, len(traces) + 1, size or len(traces))
    return [replace(trial, traces=traces[begin:end]) for begin, end in pairwise(cuts)]


def _shared_share(groups: Sequence[Requests]) -> float | None:
    """The share of prompt tokens that a perfect prefix cache would have hit, where sharing was asked for."""
    if all(np.isnan(one.shared_tokens).all() for one in groups):
        return None
    shared = sum(float(np.nansum(one.shared_tokens)) for one in groups)
    return shared / max(1, sum(float(one.prompt_tokens.sum()) for one in groups))


def _by_turn(trials: Sequence[Trial]) -> list[TurnFigures]:
    groups = list(map(finished, trials))
    turns = sorted({int(turn) for one in groups for turn in np.unique(one.turn) if turn})
    return [_turn_figures(turn, [one.where(one.turn == turn) for one in groups]) for turn in turns]


def _turn_figures(turn: int, sent: Sequence[Requests]) -> TurnFigures:
    answered = [one.where(one.tick_count > 0) for one in sent]
    lengths = np.concatenate([one.prompt_tokens for one in answered])
    ttfts = 1000 * np.concatenate([formulas.ttft(one) for one in answered])
    ttfts = ttfts[~np.isnan(ttfts)]
    return TurnFigures(
        turn=turn,
        requests=sum(map(len, sent)),
        failed=sum(map(len, sent)) - len(lengths),
        prompt_tokens=median_count(lengths) if len(lengths) else None,
        ttft_ms=float(np.median(ttfts)) if len(ttfts) else None,
        ttft_p90_ms=float(np.percentile(ttfts, 90)) if len(ttfts) >= 10 else None,
        cache_hit_share=formulas.cache_hit_share(answered),
        shared_share=_shared_share(answered),
    )


def _server_state(trials: Sequence[Trial]) -> ServerState | None:
    """Sum up what the server's own page said during a row's trials."""
    all_series = [trial.server_metrics for trial in trials if trial.server_metrics]
    if not all_series:
        return None

    def readings(name: str) -> list[float]:
        return [value for series in all_series for value in series.get(name, ()) if value is not None]

    def increase(name: str) -> float | None:
        """How far a counter rose. SGLang leaves one out until it first does, and a restart sets it back."""
        counts = [[value or 0.0 for value in series[name]] for series in all_series if len(series.get(name, ())) > 1]
        rises = [one[-1] - one[0] for one in counts if one == sorted(one)]
        return sum(rises) if rises else None

    hits, queries, waiting = increase("prefix_hit_tokens"), increase("prefix_query_tokens"), readings("waiting")
    return ServerState(
        peak_running=max(readings("running"), default=None),
        peak_waiting=max(waiting, default=None),
        waiting_share=sum(map(bool, waiting)) / len(waiting) if waiting else None,
        peak_kv_cache_share=max(readings("kv_cache_share"), default=None),
        prefix_hit_share=min(1.0, hits / queries) if hits is not None and queries else None,
        preemptions=increase("preemptions"),
    )
