"""What charts need beyond the summary: each trial in time, and each row's place under its roofline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

from tokenpace.commands import COMMANDS
from tokenpace.metrics.values import of_trial
from tokenpace.records import Run, Trial
from tokenpace.summary.across import label_of
from tokenpace.summary.roofline import Roofline, roofline

Point = tuple[float, float]


@dataclass
class Details:
    drift: dict[str, list[Point]] = field(default_factory=dict)  # seconds into its run, and speed over its row's
    prefills: dict[str, list[Point]] = field(default_factory=dict)  # operations a byte, and a second
    decodes: dict[str, list[Point]] = field(default_factory=dict)
    roofs: dict[Point, str] = field(default_factory=dict)  # bytes and operations a second


def details(runs: Mapping[str, Run], short_names: Mapping[str, str]) -> Details:
    """Gather the details under the variants' short names. A run on its own has an empty label."""
    found = Details()
    for label, run in runs.items():
        rows = [(name, case) for name in run.experiment.names for case in run.experiment.cases]
        start = min((trial.started for row in rows for trial in run.trials(*row)), default=0)
        metric = COMMANDS[run.experiment.command].main_metric
        for variant, case in rows:
            name = short_names[label_of(label, variant) if label else variant]
            found.drift.setdefault(name, []).extend(_drift(run.trials(variant, case), metric, start))
            if isinstance(roof := roofline(run, variant, case), Roofline):
                _add_roofline(found, name, roof)
    return found


def _drift(trials: list[Trial], metric: str, start: float) -> list[Point]:
    speeds = [(trial, speed) for trial in trials if (speed := of_trial(metric, trial))]
    middle = median(speed for _, speed in speeds) if speeds else 0
    return [(trial.started - start, speed / middle) for trial, speed in speeds]


def _add_roofline(found: Details, name: str, roof: Roofline) -> None:
    limits, dtype = roof.limits, roof.loaded.arithmetic
    found.roofs[limits.bandwidth, limits.operations(dtype)] = f"{limits.device}, {limits.dtype_for(dtype)}"
    for phases, points in ((roof.prefills, found.prefills), (roof.decodes, found.decodes)):
        if phases:
            intensity = median(phase.cost.operations / phase.cost.bytes for phase in phases)
            points.setdefault(name, []).append((intensity, median(p.cost.operations / p.seconds for p in phases)))
