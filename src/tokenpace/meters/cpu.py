"""Meters of CPU time. Their readings explain why figures are noisy."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from tokenpace.meters import cgroups
from tokenpace.records import Readings


def usable_cores() -> set[int]:
    """Return the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cpu_capacity() -> float:
    """Return how many cores' worth of time this process may use: its usable cores, or its CPU quota if that is less."""
    cores = len(usable_cores())
    return min(cores, cgroups.cpu_quota() or cores)


def threads_for(cores: int) -> int:
    """Return a thread for each of so many cores, or as many as the CPU quota keeps running, and at least one."""
    return max(1, min(cores, int(cpu_capacity())))


class Growth:
    """Reads how much a running total, such as of CPU seconds, grew during the trial."""

    def __init__(self, name: str, total: Callable[[], float]) -> None:
        self._name = name
        self._total = total

    def start(self) -> None:
        self._before = self._total()

    def stop(self) -> Readings:
        return {self._name: max(0.0, self._total() - self._before)}


class CoreUse:
    """Reads the time that any process spent on this worker's cores, and that a hypervisor took from them."""

    def start(self) -> None:
        self._started, self._before = time.perf_counter(), _core_seconds()

    def stop(self) -> Readings:
        used = {name: max(0.0, seconds - self._before[name]) for name, seconds in _core_seconds().items()}
        return used | {"wall_s": time.perf_counter() - self._started, "cores": len(usable_cores())}


def _core_seconds() -> Readings:
    """Return the usable cores' running totals, or none in a variant's own environment that lacks psutil."""
    with suppress(ImportError):
        import psutil

        usable = usable_cores()
        cores = [times for number, times in enumerate(psutil.cpu_times(percpu=True)) if number in usable]
        return {
            "machine_cpu_s": sum(core.user + core.system + core.nice for core in cores),
            "stolen_cpu_s": sum(getattr(core, "steal", 0.0) for core in cores),
        }
    return {}
