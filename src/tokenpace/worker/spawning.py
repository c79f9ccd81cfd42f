"""The two ways to start a worker process: anew, or as a fork of one that has imported the libraries."""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokenpace import environment
from tokenpace.errors import InputError
from tokenpace.meters.cpu import threads_for
from tokenpace.records import Settings
from tokenpace.worker import boot


@dataclass(frozen=True)
class Child:
    """A process that was started, and the way to wait for its end."""

    pid: int
    wait: Callable[[float], int | None]  # for so many seconds at most; gives its exit code if it has ended


# Starts a worker, given its ends of three descriptors: the channel for calls, a lifeline that closes when the parent
# is gone, and its output.
Spawn = Callable[[int, int, int], Child]


def process_settings(settings: Settings) -> Settings:
    """The settings that apply to a worker's process, and not to its engine."""
    return {key: value for key, value in settings.items() if key == "python" or key.startswith("env.")}


def _thread_variables(ranks: int) -> dict[str, str]:
    """Return the variables that size the libraries' thread pools, where their own defaults would be too large.

    They count the machine's cores, and know neither of a CPU quota nor of the other ranks on this host.
    """
    # torch, the BLAS libraries and vLLM take a thread for each physical core, and tokenizers for each logical one.
    defaults = {"OMP_NUM_THREADS": environment.physical_cores(), "RAYON_NUM_THREADS": environment.usable_cores()}
    allowed = {name: max(1, threads_for(cores) // ranks) for name, cores in defaults.items()}
    return {name: str(threads) for name, threads in allowed.items() if threads < defaults[name]}


def spawn_anew(settings: Settings, channel: int, lifeline: int, output: int, ranks: int = 1) -> Child:
    """Start a worker, as one of so many `ranks` on this host. The user's own variables win over the defaults."""
    python = settings.get("python", sys.executable)
    variables = {key.removeprefix("env."): value for key, value in settings.items() if key.startswith("env.")}
    # As if its environment were activated: libraries build extensions with the ninja in there.
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(python).absolute().parent)])
    try:
        process = subprocess.Popen(
            [python, "-u", boot.__file__, str(channel)],
            stdin=lifeline,
            stdout=output,
            stderr=output,
            env=_thread_variables(ranks) | os.environ | {"PATH": path} | variables,
            pass_fds=[channel],
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
    except OSError as error:
        raise InputError(f"cannot run python={Path(python)}: {error.strerror}") from None

    def wait(seconds: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        return process.returncode

    return Child(process.pid, wait)
