"""From the lines of a format 1 results file to today's format."""

from typing import Any

Line = dict[str, Any]

_BUDGET_OPTIONS = ("num_trials", "precision", "max_time", "rounds")
_DEFAULT_PRECISION = 0.02  # Format 1 saved the default as if it had been asked for.
_READINGS = {
    "usage": {
        "wall": "wall_s",
        "worker_cpu": "worker_cpu_s",
        "machine_cpu": "machine_cpu_s",
        "stolen_cpu": "stolen_cpu_s",
    },
    "lag": {"mean": "client_lag_mean_s", "p99": "client_lag_p99_s", "busy": "client_cores"},
}


def migrated(line: Line) -> Line:
    """Return a line in today's format. One that already is comes back unchanged.

    Each line is told by its own fields, because a format 1 file that was resumed goes on in today's.
    """
    if line["type"] == "header" and "plan" in line:
        return _header(line)
    if line["type"] == "trial" and "readings" not in line:
        return _trial(line)
    if line["type"] == "notice" and "message" in line:
        return line | {"kind": line["code"], "fields": {"text": line["message"]}}
    return line


def _header(line: Line) -> Line:
    options = dict(line["plan"])
    budget = {name: options.pop(name) for name in _BUDGET_OPTIONS}
    if budget["precision"] == _DEFAULT_PRECISION:
        budget["precision"] = None
    experiment = {key: line[key] for key in ("command", "variants", "cases")} | {"options": options}
    return line | {"experiment": experiment, "budget": budget}


def _trial(line: Line) -> Line:
    readings = _peak(line.get("peak_memory_bytes"))
    for group, names in _READINGS.items():
        readings |= {names[key]: value for key, value in (line.get(group) or {}).items()}
    parts = [_peak(peak) for peak in line.get("rank_peaks") or ()]
    return line | {"cost_s": readings.get("wall_s", 0.0), "readings": readings, "part_readings": parts or None}


def _peak(peak: int | None) -> Line:
    return {} if peak is None else {"peak_memory_bytes": peak}
