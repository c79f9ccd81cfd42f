"""Says where a page's figures came from: in its title, under a saved chart, and in its tables of the environment."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenpace.records import Run
from tokenpace.report.document import Column, Table
from tokenpace.report.heading import hardware_text, pairs
from tokenpace.report.numbers import NOTHING, number, size
from tokenpace.summary.names import base_name
from tokenpace.summary.schema import Figures
from tokenpace.summary.sentences import fixed_sizes_text

_MOST_NAMED = 3


def title(figures: Figures, runs: Mapping[str, Run]) -> str:
    """Name a report so that its tab or bookmark can be told from another's. A label comes first, to stay in view."""
    names = [variant["name"] for variant in figures["variants"]]
    compared = " vs ".join(names) if len(names) == 2 else f"{len(names)} variants" if len(names) > 2 else ""
    commands = _listed(run.experiment.command for run in runs.values())
    parts = [_labels(runs), _short_models(figures), compared, f"tokenpace {commands}", _dates(runs)]
    return " · ".join(filter(None, parts))


def file_stem(figures: Figures, runs: Mapping[str, Run]) -> str:
    """Start the names of a report's saved charts, so that another report's do not replace them."""
    dates = (str(run.environment.get("date", ""))[:19].replace("-", "").replace(":", "") for run in runs.values())
    return " ".join([_short_models(figures), _labels(runs), *dates])


def chart_notes(figures: Figures, runs: Mapping[str, Run]) -> list[str]:
    """List what a chart needs under it to be understood without its page."""
    hardware = (
        hardware_text(run.environment) + (" (the client's)" if run.experiment.command == "load" else "")
        for run in runs.values()
    )
    notes = {
        "Model": _listed(_models(figures)),
        "Sizes": fixed_sizes_text(row["case"] for row in figures["rows"]),
        "Baseline": _listed(one["baseline"] for one in figures["comparisons"]),
        "Hardware": _listed(hardware, "; "),
        "Measured with tokenpace": ", ".join(filter(None, [_dates(runs), _labels(runs)])),
    }
    return [f"{name}: {text}" for name, text in notes.items() if text]


def machines_table(runs: Mapping[str, Run]) -> Table:
    """Tabulate the machine of each run, and when and at which commit the run was made."""
    described = {label: _machine_facts(run) for label, run in runs.items()}
    keys = list(dict.fromkeys(key for one in described.values() for key in one if one[key] != NOTHING))
    columns = (Column(label, [one.get(key, NOTHING) for key in keys], True) for label, one in described.items())
    return Table([Column("", keys, True), *columns])


def software_table(figures: Figures) -> Table:
    """Tabulate each variant's settings, as they were in effect, and its libraries."""
    variants = figures["variants"]
    libraries = [", ".join(map(" ".join, variant["libraries"].items())) or NOTHING for variant in variants]
    names = [Column("variant", [variant["name"] for variant in variants], True)] if len(variants) > 1 else []
    settings = Column("settings in effect", [" ".join(pairs(variant["settings"])) for variant in variants], True)
    return Table([*names, settings, Column("libraries", libraries, True)])


def _machine_facts(run: Run) -> dict[str, str]:
    machine = run.environment
    facts = {"hardware": hardware_text(machine), "CPU cache": size(machine.get("cpu_cache_bytes"))}
    for key in ("driver", "os", "load_average", "date", "label", "commit", "tokenpace"):
        facts[key.replace("_", " ")] = str(machine.get(key) or NOTHING)
    for limits in run.limits.values():
        speeds = ", ".join(f"{number(speed / 1e9)} in {dtype}" for dtype, speed in limits.matmul.items())
        facts[f"limits of {limits.device}"] = f"{number(limits.bandwidth / 1e9)} GB/s; GFLOP/s: {speeds}"
    return facts


def _models(figures: Figures) -> list[str]:
    return [str(variant["settings"]["model"]) for variant in figures["variants"] if "model" in variant["settings"]]


def _short_models(figures: Figures) -> str:
    return _listed(map(base_name, _models(figures)))


def _labels(runs: Mapping[str, Run]) -> str:
    return _listed(run.environment.get("label") for run in runs.values())


def _dates(runs: Mapping[str, Run]) -> str:
    dates = (str(run.environment.get("date", "")) for run in runs.values())
    return _listed(date.replace("T", " ").replace("+00:00", " UTC") for date in dates)


def _listed(items: Iterable[Any], separator: str = ", ") -> str:
    """Join the first few different items, and count the rest."""
    names = [str(item) for item in dict.fromkeys(items) if item]
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return separator.join(names[:_MOST_NAMED]) + more
