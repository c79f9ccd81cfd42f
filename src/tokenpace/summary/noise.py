"""Warnings about figures that are less sure than they should be, with the likely cause."""

from collections.abc import Sequence
from statistics import median

from tokenpace.records import Case, Trial
from tokenpace.stats.intervals import relative_width
from tokenpace.stats.samples import Samples
from tokenpace.summary.schema import Row, Warning
from tokenpace.summary.sentences import case_text

_TOLERATED = 0.05  # where no precision was aimed at
_BUSY_CORES = 0.15
_STOLEN_CORES = 0.05


def noise_warnings(samples: Samples, rows: Sequence[Row]) -> list[Warning]:
    plan = samples.run.header.plan
    aimed = not plan["num_trials"] and len(samples.run.header.variants) == 1
    limit = plan["precision"] if aimed else max(plan["precision"], _TOLERATED)
    fine = [row for row in rows if row["status"] == "ok"]
    warnings = []
    if single := [row for row in fine if row["trials"] == 1]:
        why = "Raise -n." if plan["num_trials"] else "There was time for only one: raise --max-time, or set -n."
        message = f"{_share(single, rows)} one trial, and so no interval. {why}"
        warnings.append(Warning(code="single_trial", message=message))

    widest = [max((relative_width(row["metrics"][name]) or 0, name) for name in samples.metrics.judged) for row in fine]
    if noisy := [(width, name, row) for (width, name), row in zip(widest, fine, strict=True) if width > limit]:
        width, metric, row = max(noisy, key=lambda entry: entry[0])
        case = Case(**row["case"])
        where = f"{row['variant']}, " if len(samples.run.header.variants) > 1 else ""
        cause = _cause(samples.run.trials(row["variant"], case), samples.values(row["variant"], case, metric), aimed)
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


def _cause(trials: Sequence[Trial], values: Sequence[float], aimed: bool) -> str:
    wall = sum(trial.usage.wall for trial in trials) or 1
    others = sum(trial.usage.machine_cpu - trial.usage.worker_cpu for trial in trials) / wall
    stolen = sum(trial.usage.stolen_cpu for trial in trials) / wall
    more = "raise --max-time" if aimed else "run more trials"
    if len(values) < 6:
        return f"{len(values)} trials are few: {more}."
    # The kernel counts CPU time in steps of 10 ms. In a load test, the other process may be the server.
    if others > _BUSY_CORES and wall > 1 and not trials[0].lag:
        return f"Other processes kept {others:.1f} cores busy: stop them, or leave them room with --threads."
    if stolen > _STOLEN_CORES:
        return f"The hypervisor took {stolen:.2f} cores away: use a dedicated machine, or {more}."
    half = len(values) // 2
    change = median(values[half:]) / median(values[:half]) - 1
    if abs(change) > _TOLERATED:
        return (
            f"It drifted by {change:+.0%} during the case, as with heat, a cold start or a shared host: "
            "try --delay or more --warmup."
        )
    if wall / len(trials) < 0.05:
        return f"Trials are so short that the scheduler's jitter shows: use a larger case, or {more}."
    return f"Nothing else here was busy, so the likely cause is a shared host or a changing clock speed: {more}."
