"""How long other programs kept a process from its cores. Only Linux tells."""

import time
from contextlib import suppress
from pathlib import Path

from tokenpace.meters.cpu import usable_cores


def thread_times(pid: int) -> dict[int, tuple[float, float]]:
    """For each of a process's threads, the seconds that it has run and that it has waited for a core."""
    times = {}
    with suppress(OSError):
        for thread in Path("/proc", str(pid), "task").iterdir():
            with suppress(OSError):  # It may have ended.
                running, waiting, _ = (thread / "schedstat").read_bytes().split()
                times[int(thread.name)] = int(running) / 1e9, int(waiting) / 1e9
    return times


class Contention:
    """Measures one turn at a time, from when it is made."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cores = len(usable_cores())
        self.start()

    def start(self) -> None:
        self._before, self._started = thread_times(self._pid), time.perf_counter()

    def stop(self) -> float:
        """Return the seconds that the process's threads waited for cores which something else had."""
        capacity = self._cores * (time.perf_counter() - self._started)
        ran = waited = 0.0
        for thread, (running, waiting) in thread_times(self._pid).items():
            ran_before, waited_before = self._before.get(thread, (0, 0))
            ran, waited = ran + running - ran_before, waited + waiting - waited_before
        # A process with more threads than cores waits for itself, and that is part of its own speed.
        return round(max(0.0, min(waited, capacity - ran)), 6)
