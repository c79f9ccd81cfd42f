"""Puts a history together: its runs, each row's trend, and the changes in them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import exp, expm1, log, log1p, sqrt
from pathlib import Path
from statistics import median

from tokenpace.errors import InputError
from tokenpace.history.changes import LEAST_RUNS, Series, Trend
from tokenpace.history.experiments import main_experiment
from tokenpace.history.files import read_snapshots
from tokenpace.history.schema import Change, FailedRow, History, LeftOut, OddRun, RunInfo, SeriesName, TrendInfo
from tokenpace.history.snapshot import Reading, Snapshot
from tokenpace.history.tracks import Track, environment_changes, tracks
from tokenpace.history.trends import Measured, trends
from tokenpace.metrics.table import METRICS
from tokenpace.stats.intervals import Estimate

FORMAT = 1
_MOST_NAMED = 3


@dataclass(frozen=True)
class _Followed:
    """One metric of one row, over the runs that have it."""

    name: SeriesName
    readings: dict[int, Reading]  # by run
    incomparable_runs: list[int]

    def measured(self) -> Measured:
        readings = self.readings.values()
        scatter = median([one.scatter for one in readings if one.scatter is not None] or [0])
        errors = [scatter / sqrt(one.trials) for one in readings]
        return Measured(list(self.readings), Series([log(one.value) for one in readings], errors))


def read_history(paths: Sequence[Path], margin: float) -> History:
    """The history of the results files at these paths. A change within `margin` is not reported."""
    snapshots, left_out = read_snapshots(paths)
    if not snapshots:
        raise InputError(_why_empty(paths, left_out))
    snapshots, others = main_experiment(snapshots)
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
        left_out=left_out + others,
    )
    _add_trends(found, [one for name, track in all_tracks.items() for one in _followed(name, track)])
    return found


def _why_empty(paths: Sequence[Path], left_out: list[LeftOut]) -> str:
    if not left_out:
        return f"there are no results files (the .jsonl files that runs save) in {', '.join(map(str, paths))}"
    more = f"; and {len(left_out) - _MOST_NAMED:,} more" if len(left_out) > _MOST_NAMED else ""
    return f"no file can be used: {'; '.join(one['message'] for one in left_out[:_MOST_NAMED])}{more}"


def _run_info(number: int, run: Snapshot) -> RunInfo:
    return RunInfo(
        run=number,
        label=run.label or run.commit or run.path.stem,
        date=run.date.isoformat(),
        commit=run.commit,
        file=str(run.path),
        finished=run.finished,
    )


def _followed(variant: str, track: Track) -> Iterator[_Followed]:
    for case in dict.fromkeys(case for one in reversed(track.values()) for case in one.readings):
        rows = {run: one.readings[case] for run, one in track.items() if case in one.readings}
        for metric in METRICS:
            if readings := {run: row[metric] for run, row in rows.items() if metric in row}:
                kind = readings[max(readings)].kind
                yield _Followed(
                    SeriesName(variant=variant, case=case.sizes(), metric=metric),
                    {run: one for run, one in readings.items() if one.kind == kind},
                    [run for run, one in readings.items() if one.kind != kind],
                )


def _add_trends(history: History, followed: list[_Followed]) -> None:
    """Add every series to the history, and the changes and odd runs of those that are long enough to judge."""
    judged = []
    for one in followed:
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
        if len(one.readings) >= LEAST_RUNS:
            judged.append((one.name, info, one.measured()))
    found = trends([measured for _, _, measured in judged], log1p(history["margin"]))
    for (name, info, measured), (trend, standard) in zip(judged, found, strict=True):
        info["levels"], info["drift"] = [exp(level) for level in trend.levels], trend.drift
        if not (trend.steps or trend.creep):
            info["detectable"] = expm1(measured.series.detectable(standard))
        history["changes"] += _changes(history, name, info["runs"], trend)
        for place in trend.odd:
            run = history["runs"][info["runs"][place] - 1]
            value, level = info["values"][place], exp(trend.levels[place])
            history["odd_runs"].append(
                OddRun(run=run["run"], label=run["label"], date=run["date"], **name, value=value, level=level)
            )
    history["changes"].sort(key=lambda change: change["run"])
    history["odd_runs"].sort(key=lambda odd: odd["run"])


def _changes(history: History, name: SeriesName, runs: list[int], trend: Trend) -> Iterator[Change]:
    sign = -1 if METRICS[name["metric"]].lower_is_better else 1
    spans = [(step.place - 1, step.place, step.earliest, step.latest, step.size) for step in trend.steps]
    if trend.creep:
        spans.append((0, len(runs) - 1, 1, len(runs) - 1, trend.creep))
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
