"""Meters of peak memory use within one trial."""

import ctypes
import gc
import os
import re
from collections.abc import Callable
from pathlib import Path
from threading import Event, Thread

from tokenpace.meters import Meter
from tokenpace.records import Readings


class HighWaterMark:
    """Reads the peak of resident memory that Linux keeps. It is exact, and costs nothing while the trial runs."""

    def __init__(self, pid: int) -> None:
        self._process = Path("/proc", str(pid))

    def start(self) -> None:
        (self._process / "clear_refs").write_text("5")  # 5 resets the peak; see proc(5).

    def stop(self) -> Readings:
        found = re.search(r"VmHWM:\s*(\d+) kB", (self._process / "status").read_text())
        return {"peak_memory_bytes": int(found[1]) << 10} if found else {}


class Sampled:
    """Takes the highest of frequent readings, for systems that keep no peak. It can miss a brief spike."""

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

    def stop(self) -> Readings:
        self._done.set()
        self._thread.join()
        return {"peak_memory_bytes": max(self._peak, self._read())}


class AllocatorPeak:
    """Reads the peak that a library's allocator keeps."""

    def __init__(self, reset: Callable[[], object], read: Callable[[], int]) -> None:
        self._reset = reset
        self._read = read

    def start(self) -> None:
        self._reset()

    def stop(self) -> Readings:
        return {"peak_memory_bytes": self._read()}


def resident_memory(pid: int | None = None) -> Meter:
    """Return the best available meter of a process's resident memory, by default this one's."""
    mark = HighWaterMark(pid or os.getpid())
    try:
        mark.start()
    except OSError:  # macOS has no /proc, and some sandboxes have only part of it.
        import psutil

        process = psutil.Process(pid)
        return Sampled(lambda: process.memory_info().rss)
    return mark


def release_freed_memory() -> None:
    """Return freed memory to the system.

    Allocators keep freed pages resident, where they would count towards the next case's peak.
    """
    gc.collect()
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    elif hasattr(libc, "malloc_zone_pressure_relief"):
        libc.malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
