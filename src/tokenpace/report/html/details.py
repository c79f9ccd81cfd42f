"""What charts need beyond the summary: each trial in time, and each row's place under its roofline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

from tokenpace.records import Case, Run
from tokenpace.stats.samples import Samples
from tokenpace.summary.across import label_of
from tokenpace.summary.roofline import Roofline, roofline

Point = tuple[float, float]


@dataclass
class Details:
    drift: dict[str, list[Point]] = field(default_factory=dict)  # seconds into its run, and speed over its row's
    prefills: dict[str, list[Point]] = field(default_factory=dict)  # operations a byte, and a second
    decodes: dict[str, list[Point]] = field(default_factory=dict)
    roofs: dict[Point, str] = field(default_factory=dict)  # bytes and operations a second


def details(runs: Mapping[str, Run]) -> Details:
    """By the variants' names in the summary. A run on its own has the label ""."""
    found = Details()
    for label, run in runs.items():
        samples = Samples(run)
        rows = [(variant.name, case) for variant in run.header.variants for case in run.header.cases]
        start = min((trial.started for row in rows for trial in run.trials(*row)), default=0)
        for variant, case in rows:
            name = label_of(label, variant) if label else variant
            found.drift.setdefault(name, []).extend(_drift(samples, variant, case, start))
            if isinstance(roof := roofline(run, variant, case), Roofline):
                _add_roofline(found, name, roof)
    return found


def _drift(samples: Samples, variant: str, case: Case, start: float) -> list[Point]:
    metric = "tokenize_tps" if samples.run.header.command == "tokenize" else "output_tps"
    speeds = samples.by_trial(variant, case, metric)
    middle = median(speed for _, speed in speeds) if speeds else 0
    return [(trial.started - start, speed / middle) for trial, speed in speeds]


def _add_roofline(found: Details, name: str, roof: Roofline) -> None:
    limits, dtype = roof.limits, roof.loaded.arithmetic
    found.roofs[limits.bandwidth, limits.operations(dtype)] = f"{limits.device}, {limits.dtype_for(dtype)}"
    for phases, points in ((roof.prefills, found.prefills), (roof.decodes, found.decodes)):
        if phases:
            intensity = median(phase.cost.operations / phase.cost.bytes for phase in phases)
            points.setdefault(name, []).append((intensity, median(p.cost.operations / p.seconds for p in phases)))
