"""Waiting for an engine's threads to rest.

OpenMP's spin for up to 200 ms after their last work, and would take the cores from the next variant's prefill.
"""

import time
from collections.abc import Callable

_MOST_SECONDS = 0.5  # some engines poll for ever
_RESTING_CORES = 0.3


def wait_until_quiet(cpu_seconds: Callable[[], float], window: float) -> None:
    """`window` must span a few steps of the CPU clock."""
    deadline = time.monotonic() + _MOST_SECONDS
    while time.monotonic() < deadline:
        before = cpu_seconds()
        time.sleep(window)
        if cpu_seconds() - before < _RESTING_CORES * window:
            return
