"""The machine that a run is made on."""

import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil


def describe() -> dict[str, Any]:
    gpus, driver = _nvidia_gpus()
    return {
        "tokenpace": version("tokenpace"),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "os": platform.platform(),
        "cpu": _cpu_name(),
        "cores": usable_cores(),
        "memory_bytes": _memory_limit(),
        "gpus": gpus,
        "driver": driver,
        "load_average": round(psutil.getloadavg()[0], 2),
    }


def available_memory() -> int:
    return min(psutil.virtual_memory().available, _memory_limit())


def cpu_seconds() -> tuple[float, float]:
    """CPU time so far, over all cores: spent by any process, and taken away by a hypervisor."""
    times = psutil.cpu_times()
    return times.user + times.system + getattr(times, "nice", 0.0), getattr(times, "steal", 0.0)


def physical_cores() -> int:
    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _memory_limit() -> int:
    """The machine's memory, or the container's share of it."""
    caps = [_text(Path("/sys/fs/cgroup", name)) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(cap) for cap in caps if cap.isdigit())])


def _cpu_name() -> str:
    for line in _text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return _output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()


def _nvidia_gpus() -> tuple[list[dict[str, Any]], str | None]:
    query = "--query-gpu=name,memory.total,driver_version"
    rows = [line.rsplit(", ", 2) for line in _output("nvidia-smi", query, "--format=csv,noheader,nounits").splitlines()]
    rows = [row for row in rows if len(row) == 3]
    gpus = [{"name": name, "memory_bytes": int(mib) << 20 if mib.isdigit() else None} for name, mib, _ in rows]
    return gpus, rows[0][2] if rows else None


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
