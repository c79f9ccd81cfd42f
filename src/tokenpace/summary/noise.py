"""Warnings about figures that are less sure than they should be, with the likely cause."""

from collections.abc import Sequence
from statistics import median

from tokenpace.commands import COMMANDS
from tokenpace.metrics.table import judged
from tokenpace.metrics.values import values
from tokenpace.records import Case, Run, Trial
from tokenpace.stats.intervals import relative_width
from tokenpace.stats.stopping import ROW_PRECISION
from tokenpace.summary.schema import Row, Warning
from tokenpace.summary.sentences import case_text

_TOLERATED = 0.05  # where no precision was aimed at
_BUSY_CORES = 0.15
_STOLEN_CORES = 0.05
_LEAST_WALL_SECONDS = 1  # the kernel counts CPU time in steps of 10 ms


def noise_warnings(run: Run, rows: Sequence[Row]) -> list[Warning]:
    budget, has_variants = run.budget, len(run.experiment.variants) > 1
    aimed = not budget.num_trials and not has_variants
    precision = ROW_PRECISION if budget.precision is None else budget.precision
    limit = precision if aimed else max(precision, _TOLERATED)
    measured = [row for row in rows if row["status"] == "ok"]
    warnings = []
    if single := [row for row in measured if row["trials"] == 1]:
        why = "Raise -n." if budget.num_trials else "There was time for only one: raise --max-time, or set -n."
        message = f"{_share(single, rows)} one trial, and so no interval. {why}"
        warnings.append(Warning(code="single_trial", message=message))

    names = [metric.name for metric in judged(run.experiment.command, None)]
    widest = [max((relative_width(row["metrics"][name]) or 0, name) for name in names) for row in measured]
    if noisy := [(width, name, row) for (width, name), row in zip(widest, measured, strict=True) if width > limit]:
        width, metric, row = max(noisy, key=lambda entry: entry[0])
        trials = run.trials(row["variant"], Case(**row["case"]))
        where = f"{row['variant']}, " if has_variants else ""
        cause = _cause(trials, values(metric, trials), aimed, COMMANDS[run.experiment.command].measures_a_server)
        message = (
            f"{_share(noisy, rows)} an interval wider than ±{limit * 100:g}%, up to ±{width:.1%} "
            f"({metric} at {where}{case_text(row['case'])}). {cause}"
        )
        warnings.append(Warning(code="noisy", message=message))
    return warnings


def _share(some: Sequence[object], rows: Sequence[Row]) -> str:
    if len(rows) == 1:
        return "The row has"
    return f"{len(some)} of {len(rows)} rows {'has' if len(some) == 1 else 'have'}"


def _cause(trials: Sequence[Trial], speeds: Sequence[float], aimed: bool, is_server: bool) -> str:
    def total(reading: str) -> float:
        return sum(trial.readings.get(reading, 0) for trial in trials)

    wall = total("wall_s") or 1
    own, stolen = total("worker_cpu_s") / wall, total("stolen_cpu_s") / wall
    others = total("machine_cpu_s") / wall - own
    is_known = wall > _LEAST_WALL_SECONDS and "machine_cpu_s" in trials[0].readings
    more = "raise --max-time" if aimed else "run more trials"
    if len(speeds) < 6:
        return f"{len(speeds)} trials are few: {more}."
    if is_known and others > _BUSY_CORES and not is_server:
        return f"Other processes kept {others:.1f} cores busy: stop them, or leave them room with --threads."
    if stolen > _STOLEN_CORES:
        return f"The hypervisor took {stolen:.2f} cores away: use a dedicated machine, or {more}."
    half = len(speeds) // 2
    change = median(speeds[half:]) / median(speeds[:half]) - 1
    if abs(change) > _TOLERATED:
        return (
            f"It drifted by {change:+.0%} during the case, as with heat, a cold start or a shared host: "
            "try --delay or more --warmup."
        )
    if wall / len(trials) < 0.05:
        return f"Trials are so short that the scheduler's jitter shows: use a larger case, or {more}."
    if is_known and others > _BUSY_CORES:
        return f"Other processes, which may be the server, kept {others:.1f} of the client's cores busy: {more}."
    if own > 0.8 * trials[0].readings.get("cores", float("inf")):
        return f"The engine used all its cores, so even brief work by anything else, or a shared host, shows: {more}."
    return f"No cause shows on the cores that it used, so it may be a shared host or a changing clock speed: {more}."
