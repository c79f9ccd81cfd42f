"""A worker's first steps. Run as a script, by a Python that may not have tokenpace installed."""

import os
import signal
import sys
import time
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

GRACE_SECONDS = 3
_MOST_DESCRIPTORS = 1 << 16


def leave_a_guard() -> None:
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


def import_tokenpace() -> None:
    """Import this package alone. Its site-packages on the path would shadow the chosen Python's."""
    spec = spec_from_file_location("tokenpace", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["tokenpace"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tokenpace"])


if __name__ == "__main__":
    channel = int(sys.argv[1])
    os.set_inheritable(channel, False)
    leave_a_guard()
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    import_tokenpace()

    from tokenpace.worker.host import serve

    serve(channel)
