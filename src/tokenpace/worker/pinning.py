"""Keeps a worker's busiest thread on one core while it takes turns. Only Linux can."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenpace.meters.contention import thread_times
from tokenpace.meters.cpu import usable_cores


@contextmanager
def pinned() -> Iterator[None]:
    """Pin the busiest thread to the first core, which is the same core for every variant.

    Left alone, each worker tends to stay on a core of its own, and any difference between the two cores reads as a
    difference between the variants.
    """
    cores, times = usable_cores(), thread_times(os.getpid())
    if times:
        _allow(max(times, key=times.__getitem__), {min(cores)})
    try:
        yield
    finally:
        for thread in thread_times(os.getpid()):  # Threads that were started meanwhile have inherited the pin.
            if thread not in times or thread == max(times, key=times.__getitem__):
                _allow(thread, cores)


def _allow(thread: int, cores: set[int]) -> None:
    with suppress(OSError):  # It may have ended.
        os.sched_setaffinity(thread, cores)
