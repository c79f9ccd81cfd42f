"""The guard process, which makes sure that no worker outlives its parent."""

import os
import signal
import time

GRACE_SECONDS = 3
_MOST_DESCRIPTORS = 1 << 16


def start_guard() -> None:
    """Fork a process that ends this process group once the parent is gone.

    The parent holds the other end of stdin, so that closes even on `kill -9`. A thread could not do
    this job: it would wait for the GIL behind a hung library.
    """
    group = os.getpgrp()
    if guard := os.fork():
        os.setpgid(guard, guard)  # Ctrl-Z stops the group, and the parent may be killed before it wakes that again.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        return
    try:
        os.closerange(1, _MOST_DESCRIPTORS)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.read(0, 1)
        # The group's number cannot have been reused, since it is also that of the guard's session.
        os.killpg(group, signal.SIGTERM)
        os.killpg(group, signal.SIGCONT)  # A worker that is stopped would miss the first signal.
        time.sleep(GRACE_SECONDS / 3)
        os.killpg(group, signal.SIGKILL)
    finally:
        os._exit(0)
