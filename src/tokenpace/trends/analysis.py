"""Builds a history from results files: its runs, a trend for each metric of each row, and the changes in them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import exp, expm1, log, log1p, sqrt
from pathlib import Path
from statistics import median

from tokenpace.metrics.table import METRICS
from tokenpace.stats.intervals import Estimate
from tokenpace.trends.change_points import MIN_RUNS, Series, Trend, fit_trends
from tokenpace.trends.files import read_snapshots
from tokenpace.trends.schema import Change, FailedRow, History, Outlier, RunInfo, SeriesName, TrendInfo
from tokenpace.trends.snapshot import Reading, Snapshot
from tokenpace.trends.tracks import Track, environment_changes, tracks

FORMAT = 1


@dataclass(frozen=True)
class _MetricReadings:
    """One metric of one row, over the runs that have it."""

    name: SeriesName
    readings: dict[int, Reading]  # by run
    incomparable_runs: list[int]

    def series(self) -> Series:
        """Return the values on a log scale, with standard errors from the typical spread of trials in a run."""
        readings = self.readings.values()
        log_std = median([one.log_std for one in readings if one.log_std is not None] or [0])
        errors = [log_std / sqrt(one.trials) for one in readings]
        return Series(list(self.readings), [log(one.value) for one in readings], errors)


def read_history(paths: Sequence[Path], margin: float) -> History:
    """Return the history of the results files at these paths. A change within `margin` is not reported."""
    snapshots, left_out = read_snapshots(paths)
    all_tracks, latest = tracks(snapshots), snapshots[-1]
    found = History(
        format=FORMAT,
        command=latest.command,
        models=list(dict.fromkeys(variant.model for variant in latest.variants.values() if variant.model)),
        environment=latest.machine,
        margin=margin,
        runs=[_run_info(number, one) for number, one in enumerate(snapshots, start=1)],
        changes=[],
        odd_runs=[],
        trends=[],
        environment_changes=environment_changes(all_tracks),
        failed_rows=[
            FailedRow(run=number, variant=variant, case=case.sizes(), status=status)
            for number, one in enumerate(snapshots, start=1)
            for variant, case, status in one.failures
        ],
        left_out=left_out,
    )
    _add_trends(found, [one for name, track in all_tracks.items() for one in _metric_readings(name, track)])
    return found


def _run_info(number: int, run: Snapshot) -> RunInfo:
    return RunInfo(
        run=number,
        label=run.label or run.commit or run.path.stem,
        date=run.date.isoformat(),
        commit=run.commit,
        file=str(run.path),
        finished=run.finished,
    )


def _metric_readings(variant: str, track: Track) -> Iterator[_MetricReadings]:
    """Yield the readings of each case and metric of a variant, without those of another kind than the latest."""
    for case in dict.fromkeys(case for one in reversed(track.values()) for case in one.readings):
        rows = {run: one.readings[case] for run, one in track.items() if case in one.readings}
        for metric in METRICS:
            if readings := {run: row[metric] for run, row in rows.items() if metric in row}:
                kind = readings[max(readings)].kind
                yield _MetricReadings(
                    SeriesName(variant=variant, case=case.sizes(), metric=metric),
                    {run: one for run, one in readings.items() if one.kind == kind},
                    [run for run, one in readings.items() if one.kind != kind],
                )


def _add_trends(history: History, all_readings: list[_MetricReadings]) -> None:
    """Add every series to the history, and the changes and outliers of those that are long enough to judge."""
    judged = []
    for one in all_readings:
        info = TrendInfo(
            **one.name,
            runs=list(one.readings),
            values=[reading.value for reading in one.readings.values()],
            levels=None,
            drift=None,
            detectable=None,
            incomparable_runs=one.incomparable_runs,
        )
        history["trends"].append(info)
        if len(one.readings) >= MIN_RUNS:
            judged.append((one.name, info, one.series()))
    found = fit_trends([series for _, _, series in judged], log1p(history["margin"]))
    for (name, info, series), (trend, criteria) in zip(judged, found, strict=True):
        info["levels"], info["drift"] = [exp(level) for level in trend.levels], trend.drift
        if not (trend.change_points or trend.gradual_change):
            info["detectable"] = expm1(series.detectable(criteria))
        history["changes"] += _changes(history, name, info["runs"], trend)
        for index in trend.outliers:
            run = history["runs"][info["runs"][index] - 1]
            value, level = info["values"][index], exp(trend.levels[index])
            history["odd_runs"].append(
                Outlier(run=run["run"], label=run["label"], date=run["date"], **name, value=value, level=level)
            )
    history["changes"].sort(key=lambda change: change["run"])
    history["odd_runs"].sort(key=lambda outlier: outlier["run"])


def _changes(history: History, name: SeriesName, runs: list[int], trend: Trend) -> Iterator[Change]:
    """Yield a trend's changes, each with the changes of environment in the runs at which it may have begun."""
    sign = -1 if METRICS[name["metric"]].lower_is_better else 1
    spans = [(one.index - 1, one.index, one.earliest, one.latest, one.size) for one in trend.change_points]
    if trend.gradual_change:
        spans.append((0, len(runs) - 1, 1, len(runs) - 1, trend.gradual_change))
    for old, new, earliest, latest, size in spans:
        run = history["runs"][runs[new] - 1]
        yield Change(
            run=run["run"],
            label=run["label"],
            date=run["date"],
            **name,
            kind="step" if new == old + 1 else "gradual",
            speedup=Estimate(sign * size.centre, size.half_widths).figure(),
            before=exp(trend.levels[old]),
            after=exp(trend.levels[old] + size.centre),
            earliest_run=runs[earliest],
            latest_run=runs[latest],
            environment=[
                change
                for change in history["environment_changes"]
                if runs[earliest - 1] < change["run"] <= runs[latest] and name["variant"] in change["variants"]
            ],
        )
