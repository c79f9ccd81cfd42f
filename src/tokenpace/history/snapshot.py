"""What a history keeps of one run, which is little enough to hold thousands."""

import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from math import log, sqrt
from pathlib import Path
from statistics import fmean, median
from typing import Any

from tokenpace.errors import InputError
from tokenpace.metrics.comparable import dependencies, mixes_phases
from tokenpace.metrics.deviations import Work, work_done
from tokenpace.metrics.failures import row_failure
from tokenpace.metrics.table import Metric, judged, reported
from tokenpace.metrics.values import values
from tokenpace.naming import flag_name
from tokenpace.policies import final
from tokenpace.records import Case, CommandName, Loaded, Run, Settings, Status, Trial, Variant
from tokenpace.records.experiment import WORK_OPTIONS

MEMORY = "peak_memory_bytes"
# The beginnings of the options that only judge the figures, say where files are, or are a tune's own notes.
_NO_BEARING = (
    *("margin", "fail_if_", "slo", "max_error_rate", "quality", "max_kl"),
    *("dataset", "trace", "split", "column", "perfetto", "gguf_folder"),
    *("builds_on", "left_out", "levels", "fixed"),
)
_HARDWARE = ("cpu", "cores", "gpus")


@dataclass(frozen=True)
class Reading:
    """One metric of one row."""

    value: float  # the median, as the run's own report gives it
    trials: int
    scatter: float | None  # the standard deviation of its trials' logarithms
    kind: str | None  # Readings of two kinds, such as a GPU's memory and a process's, cannot be compared.


@dataclass(frozen=True)
class VariantSnapshot:
    model: str  # without its folder or its owner
    settings: Settings  # those in effect
    chosen: dict[str, Any]  # the hardware, and the settings that were asked for
    facts: dict[str, Any]  # all that could explain a change
    readings: dict[Case, dict[str, Reading]]


@dataclass(frozen=True)
class Snapshot:
    path: Path
    date: datetime
    label: str | None
    commit: str | None
    command: CommandName
    work: dict[str, Any]
    machine: dict[str, Any]
    variants: dict[str, VariantSnapshot]  # those with a row that stands
    failures: list[tuple[str, Case, Status]]
    finished: bool
    trials: int
    beginning: tuple[float, float]  # when its first trial started and ended, which a copy of the file shares


def snapshot(run: Run, path: Path) -> Snapshot:
    """Reduce a run to its medians and its setup. Raises InputError if it has no place in a history."""
    run = final.as_reported(run)
    experiment, environment = run.experiment, run.environment
    rows = [(name, case) for name in experiment.names for case in experiment.cases]
    failures = [(*row, failure.status) for row in rows if (failure := row_failure(run, *row))]
    variants = {one.name: found for one in experiment.variants if (found := _variant(run, one)).readings}
    if not variants:
        why = f"every row failed ({failures[0][2]})" if failures else "it was stopped before its first trial"
        raise InputError(f"{path} has no figures: {why}")
    trials = [trial for row in rows for trial in run.trials(*row)]
    first = min(trials, key=lambda trial: trial.started)
    return Snapshot(
        path=path,
        date=_date(environment, path),
        label=_text(environment.get("label")),
        commit=_text(environment.get("commit")),
        command=experiment.command,
        work={key: value for key, value in experiment.traffic.items() if value != WORK_OPTIONS[key]},
        machine=environment,
        variants=variants,
        failures=failures,
        finished=run.finished,
        trials=len(trials),
        beginning=(first.started, max(first.traces[0].ticks, default=0.0)),
    )


def followed(command: CommandName, case: Case) -> list[Metric]:
    """The metrics that a history follows: those that get verdicts, and memory."""
    return judged(command, case.generation_tokens) + [metric for metric in reported(command) if metric.name == MEMORY]


def canonical(value: Any) -> str:
    """Spell a setting's value so that equal values are equal texts."""
    return json.dumps(value, sort_keys=True)


def _text(value: Any) -> str | None:
    return str(value) if value else None


def _date(environment: dict[str, Any], path: Path) -> datetime:
    try:
        date = datetime.fromisoformat(environment["date"])
        return date.astimezone(UTC) if date.tzinfo else date.replace(tzinfo=UTC)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError(f"{path} is damaged: its header has no date") from None


def _variant(run: Run, variant: Variant) -> VariantSnapshot:
    loaded, machine = run.loaded.get(variant.name, Loaded({})), _machine_facts(run.environment)
    asked = {key: value for key, value in variant.settings.items() if key != "price"}  # It has no bearing on speed.
    settings = asked | {key: value for key, value in loaded.settings.items() if key != "price"}
    options = {
        flag_name(key): "a cluster" if key == "ray" and value else value  # Its address has no bearing.
        for key, value in (run.experiment.options | asdict(run.budget)).items()
        if key not in run.experiment.traffic and not key.startswith(_NO_BEARING)
    }
    readings = {
        case: found
        for case in run.experiment.cases
        if (trials := run.trials(variant.name, case))
        and not row_failure(run, variant.name, case)
        and (found := _readings(run.experiment.command, trials, loaded, work_done(run, variant.name, case)))
    }
    return VariantSnapshot(
        model=str(settings.get("model", "")).rstrip("/").rpartition("/")[2],
        settings=settings,
        chosen={key: machine[key] for key in _HARDWARE} | asked,
        facts=loaded.libraries | settings | machine | options,
        readings=readings,
    )


def _machine_facts(environment: dict[str, Any]) -> dict[str, Any]:
    gpus = [gpu["name"] for gpu in environment["gpus"]]
    return {
        **{key: environment.get(key) for key in ("cpu", "cores", "driver", "os", "tokenpace")},
        "gpus": ", ".join(f"{gpus.count(name)} x {name}" for name in dict.fromkeys(gpus)) or None,
        # A virtual machine's memory differs by a few pages from one boot to the next.
        "memory": f"{environment['memory_bytes'] / 2**30:.0f} GiB",
    }


def _readings(command: CommandName, trials: list[Trial], loaded: Loaded, work: Work) -> dict[str, Reading]:
    case, readings = trials[0].case, {}
    phases = "overlapping phases" if (case.batch_size or 1) > 1 and mixes_phases(trials[:1]) else "separate phases"
    for metric in followed(command, case):
        if found := [value for value in values(metric.name, trials) if 0 < value < float("inf")]:
            kind = loaded.memory_kind if metric.name == MEMORY else metric.phase and phases
            if deviating := [amount for amount in dependencies(metric, case) if work.deviates_in(amount)]:
                kind = f"{kind}, deviating in {', '.join(deviating)}"
            readings[metric.name] = Reading(median(found), len(found), _scatter(found), kind)
    return readings


def _scatter(found: list[float]) -> float | None:
    logs = [log(value) for value in found]
    mean = fmean(logs)
    return sqrt(sum((one - mean) ** 2 for one in logs) / (len(logs) - 1)) if len(logs) > 1 else None
