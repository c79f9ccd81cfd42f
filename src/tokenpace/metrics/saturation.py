"""Whether a load test's client kept up, and whether the machine has room for more clients."""

import numpy as np

from tokenpace.metrics.formulas import completed
from tokenpace.records import Trial

MOST_BUSY = 0.9  # of a core


def is_out_of_cpu(trial: Trial) -> bool:
    """Return whether a client used all of its core."""
    return trial.readings.get("client_cores", 0) > MOST_BUSY


def is_saturated(trial: Trial) -> bool:
    """Return whether the client fell far enough behind to move the trial's figures."""
    if not (traces := completed(trial)):
        return False
    ttft = float(np.median(traces.first_tick - traces.start))
    limits = {"client_lag_mean_s": max(0.001, 0.01 * ttft), "client_lag_p99_s": max(0.005, 0.1 * ttft)}
    return is_out_of_cpu(trial) or any(trial.readings.get(name, 0) > limit for name, limit in limits.items())


def client_count(trial: Trial) -> int:
    """Return how many processes sent a trial's requests."""
    return len(trial.part_readings or ()) or 1


def idle_cores(trial: Trial) -> float:
    """Return how many cores nothing used during a trial, or 0 if that is unknown."""
    cores, busy, wall = (trial.readings.get(key, 0) for key in ("cores", "machine_cpu_s", "wall_s"))
    return max(0.0, cores - busy / wall) if busy and wall else 0.0
