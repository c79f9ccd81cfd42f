"""What would make a measurement here slower or noisier than it should be."""

import os
from contextlib import suppress

import psutil

from tokenpace import environment
from tokenpace.meters.cpu import usable_cores
from tokenpace.records import Loaded, Notice

_LOOKS = (0.1, 0.4)  # seconds: a glance, and a longer look only if that saw something


def found(with_gpus: bool = True) -> list[Notice]:
    """Look for disturbances. Call it while none of tokenpace's own workers runs, or it finds those."""
    messages = {
        "busy_machine": _busy_cores(),
        "shared_gpu": _shared_gpus() if with_gpus else None,
        "cpu_quota": _quota(),
        "on_battery": _battery(),
    }
    return [Notice(code, message) for code, message in messages.items() if message]


def is_busy(device: str) -> bool:
    return bool(_shared_gpus() if device.startswith("cuda") else _busy_cores())


def _busy_cores() -> str | None:
    usable = usable_cores()
    for seconds in _LOOKS:
        busy = sum(share for core, share in enumerate(psutil.cpu_percent(seconds, True)) if core in usable) / 100
        if busy < max(0.5, len(usable) / 10):
            return None
    return (
        f"Other processes were keeping {busy:.1f} of {len(usable)} cores busy. On a CPU, threads that share a core can "
        f"be many times slower: stop the others, or pass --threads {max(1, round(len(usable) - busy))}."
    )


def _shared_gpus() -> str | None:
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "all").split(",")]
    indexes = {
        uuid: index
        for uuid, index in environment.nvidia_smi("gpu", "uuid", "index")
        if {"all", index} & set(visible) or uuid.startswith(tuple(name for name in visible if name))
    }
    users = environment.nvidia_smi("compute-apps", "gpu_uuid", "pid")
    shared = sorted({indexes[uuid] for uuid, pid in users if uuid in indexes and pid != str(os.getpid())})
    if not shared:
        return None
    return f"Other processes are using GPU {', '.join(shared)}: stop them, or pick another with CUDA_VISIBLE_DEVICES."


def _quota() -> str | None:
    quota, cores = environment.cpu_quota(), environment.usable_cores()
    if not quota or quota >= cores:
        return None
    return (
        f"A CPU quota allows {quota:g} of the {cores} cores here, so more threads than that stall in bursts: "
        f"pass --threads {max(1, int(quota))}, or lift the quota."
    )


def _battery() -> str | None:
    with suppress(OSError):  # a sandbox may have no /sys
        if (battery := psutil.sensors_battery()) and battery.power_plugged is False:
            return "This machine is on battery power, which lowers its clock speeds: plug it in."
    return None


def emulation(dtype: str) -> Notice:
    message = f"This CPU has no {dtype} arithmetic and only emulates it, so prefill is likely faster in float32."
    return Notice("emulated_dtype", message)


def of_variant(loaded: Loaded) -> list[Notice]:
    is_emulated = loaded.hardware == "cpu" and loaded.arithmetic in environment.emulated_dtypes()
    return [emulation(str(loaded.arithmetic))] if is_emulated else []
