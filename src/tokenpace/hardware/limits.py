"""A device's limits: measured once, and then kept for this machine."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, replace
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from tokenpace import environment
from tokenpace.hardware import disturbances
from tokenpace.records import DeviceLimits, Settings
from tokenpace.worker.handle import call_in_worker

PROBE = "tokenpace.engines.probe"
_LEAST_BUFFER_BYTES = 1 << 30
_CACHES_A_BUFFER = 8


def limits_of(device: str, host: Settings, anew: bool = False) -> DeviceLimits:
    """`host` holds the settings of the worker that measures them."""
    path = _cache_file(device, host)
    kept = None
    with suppress(OSError, ValueError):
        kept = TypeAdapter(DeviceLimits).validate_json(path.read_bytes())
    if kept and not anew:
        return kept
    threads, was_busy = environment.physical_cores(), disturbances.is_busy(device)
    limits = _measured(device, host, threads)
    if kept:
        limits = _best(limits, kept)
    elif was_busy or disturbances.is_busy(device):
        if device == "cpu" and threads > 1:  # threads that share a core with others can be fifty times slower
            limits = _best(limits, _measured(device, host, threads // 2))
        return replace(limits, disturbed=True)  # and is not kept, or every later run would look nearer its limit
    with suppress(OSError):  # a read-only home costs only the next run's time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(limits)))
    return limits


def _measured(device: str, host: Settings, threads: int) -> DeviceLimits:
    wanted = max(_LEAST_BUFFER_BYTES, _CACHES_A_BUFFER * (environment.cpu_cache_bytes() or 0))
    buffer_bytes = min(wanted, environment.available_memory() // 4)
    limits: DeviceLimits = call_in_worker(host, PROBE, "measure", device, threads, buffer_bytes)
    return limits


def _best(limits: DeviceLimits, other: DeviceLimits) -> DeviceLimits:
    matmul = {dtype: max(speed, other.matmul.get(dtype, 0)) for dtype, speed in limits.matmul.items()}
    return replace(limits, bandwidth=max(limits.bandwidth, other.bandwidth), matmul=matmul)


def _cache_file(device: str, host: Settings) -> Path:
    """A home folder may be shared by many machines."""
    machine = environment.describe()
    facts = [device, host, version("torch"), os.environ.get("CUDA_VISIBLE_DEVICES"), environment.cpu_quota()]
    facts += [machine[key] for key in ("cpu", "cores", "memory_bytes", "gpus", "driver")]
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenpace")
    folder = Path(os.environ.get("TOKENPACE_CACHE") or usual).expanduser()
    return folder / f"limits-{blake2b(json.dumps(facts).encode(), digest_size=8).hexdigest()}.json"
