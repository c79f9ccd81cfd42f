"""Reduces a run to what a history needs, its medians and its setup, so that only one run's trials are in memory."""

import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from tokenpace.errors import InputError
from tokenpace.metrics.comparable import dependencies, mixes_phases
from tokenpace.metrics.deviations import Work, work_done
from tokenpace.metrics.failures import row_failure
from tokenpace.metrics.table import judged, reported
from tokenpace.metrics.values import values
from tokenpace.naming import flag_name
from tokenpace.records import Case, CommandName, Loaded, Run, Settings, Status, Trial, Variant
from tokenpace.records.experiment import WORK_OPTIONS
from tokenpace.summary.single import as_reported

MEMORY = "peak_memory_bytes"
# Prefixes of the options that only judge the figures, say where files are, or are a tune's own notes.
_IGNORED_OPTIONS = (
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
    log_std: float | None  # the standard deviation of its trials' logarithms
    kind: str | None  # Readings of two kinds, such as a GPU's memory and a process's, cannot be compared.


@dataclass(frozen=True)
class VariantSnapshot:
    """One variant of one run."""

    model: str  # without its folder or its owner
    settings: Settings  # those in effect
    chosen: dict[str, Any]  # the hardware, and the settings that were asked for
    facts: dict[str, Any]  # all that could explain a change
    readings: dict[Case, dict[str, Reading]]


@dataclass(frozen=True)
class Snapshot:
    """One run, without its trials."""

    path: Path
    date: datetime
    label: str | None
    commit: str | None
    command: CommandName
    work: dict[str, Any]  # the options that define the prompts and traffic, where they are not the defaults
    machine: dict[str, Any]
    variants: dict[str, VariantSnapshot]  # those with a row that did not fail
    failures: list[tuple[str, Case, Status]]
    finished: bool
    trials: int
    first_trial: tuple[float, float]  # when its first trial started and ended, which a copy of the file shares


def snapshot(run: Run, path: Path) -> Snapshot:
    """Return a run's medians and setup. Raises InputError if it has no figures or no date."""
    run = as_reported(run)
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
        first_trial=(first.started, max(first.traces[0].ticks, default=0.0)),
    )


def canonical(value: Any) -> str:
    """Return a setting's value as text, such that equal values give equal texts."""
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
        if key not in run.experiment.traffic and not key.startswith(_IGNORED_OPTIONS)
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
    """Return the facts about the machine whose change could explain a change of speed."""
    gpus = [gpu["name"] for gpu in environment["gpus"]]
    return {
        **{key: environment.get(key) for key in ("cpu", "cores", "driver", "os", "tokenpace")},
        "gpus": ", ".join(f"{gpus.count(name)} x {name}" for name in dict.fromkeys(gpus)) or None,
        # A virtual machine's memory differs by a few pages from one boot to the next.
        "memory": f"{environment['memory_bytes'] / 2**30:.0f} GiB",
    }


def _readings(command: CommandName, trials: list[Trial], loaded: Loaded, work: Work) -> dict[str, Reading]:
    """Return a row's reading of each metric that gets a verdict, and of peak memory."""
    case, readings = trials[0].case, {}
    phases = "overlapping phases" if (case.batch_size or 1) > 1 and mixes_phases(trials[:1]) else "separate phases"
    memory = [metric for metric in reported(command) if metric.name == MEMORY]
    for metric in judged(command, case.generation_tokens) + memory:
        if found := [value for value in values(metric.name, trials) if 0 < value < float("inf")]:
            kind = loaded.memory_kind if metric.name == MEMORY else metric.phase and phases
            if deviating := [amount for amount in dependencies(metric, case) if work.deviates_in(amount)]:
                kind = f"{kind}, deviating in {', '.join(deviating)}"
            log_std = float(np.log(found).std(ddof=1)) if len(found) > 1 else None
            readings[metric.name] = Reading(median(found), len(found), log_std, kind)
    return readings
