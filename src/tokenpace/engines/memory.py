"""Probes for the peak of memory within one trial."""

import ctypes
import gc
import os
import re
from collections.abc import Callable
from pathlib import Path
from threading import Event, Thread
from typing import Protocol


class MemoryProbe(Protocol):
    def start(self) -> None: ...

    def stop(self) -> int | None:
        """The peak in bytes since `start`."""


class Unmeasured:
    def start(self) -> None:
        pass

    def stop(self) -> int | None:
        return None


class HighWaterMark:
    """Resident memory as Linux tracks it: exact, and at no cost while the trial runs."""

    def __init__(self, pid: int) -> None:
        self._process = Path("/proc", str(pid))

    def start(self) -> None:
        (self._process / "clear_refs").write_text("5")

    def stop(self) -> int | None:
        found = re.search(r"VmHWM:\s*(\d+) kB", (self._process / "status").read_text())
        return int(found[1]) << 10 if found else None


class Sampled:
    """The highest of frequent readings, where nothing tracks a peak. A brief spike can be missed."""

    PERIOD = 0.01

    def __init__(self, read: Callable[[], int]) -> None:
        self._read = read

    def start(self) -> None:
        self._peak = self._read()
        self._done = Event()
        self._thread = Thread(target=self._watch, daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._done.wait(self.PERIOD):
            self._peak = max(self._peak, self._read())

    def stop(self) -> int | None:
        self._done.set()
        self._thread.join()
        return max(self._peak, self._read())


def resident_memory(pid: int | None = None) -> MemoryProbe:
    mark = HighWaterMark(pid or os.getpid())
    try:
        mark.start()
    except OSError:  # macOS, and sandboxes with a partial /proc
        import psutil

        process = psutil.Process(pid)
        return Sampled(lambda: process.memory_info().rss)
    return mark


def release_freed_memory() -> None:
    """Allocators keep freed pages resident, where they would count towards the next case's peak."""
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    elif hasattr(libc, "malloc_zone_pressure_relief"):
        libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
