"""Waits for an engine's threads to go idle.

OpenMP's threads spin for up to 200 ms after their last work, and would take the cores from the next
variant's prefill.
"""

import time
from collections.abc import Callable

USUAL_WAIT_SECONDS = 0.5
_RESTING_CORES = 0.3


def wait_until_quiet(cpu_seconds: Callable[[], float], window: float, most_seconds: float = USUAL_WAIT_SECONDS) -> None:
    """Wait until a process uses almost no CPU time for `window` seconds.

    The window must span a few ticks of the clock behind `cpu_seconds`. The wait ends after `most_seconds` in any case,
    as some engines never stop polling.
    """
    deadline = time.monotonic() + most_seconds
    while time.monotonic() < deadline:
        before = cpu_seconds()
        time.sleep(window)
        if cpu_seconds() - before < _RESTING_CORES * window:
            return
