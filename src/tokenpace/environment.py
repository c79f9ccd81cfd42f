"""The machine that a run is made on."""

import os
import platform
import re
import subprocess
from datetime import UTC, datetime
from importlib.metadata import version
from math import ceil
from pathlib import Path
from typing import Any

import psutil

from tokenpace.meters import cgroups, cpu

# The flags of x86 and Arm under Linux, and the features under macOS, any of which means real arithmetic in a dtype.
_NATIVE = {
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16", "FEAT_BF16"},
    "float16": {"avx512_fp16", "amx_fp16", "asimdhp", "FEAT_FP16"},
}


def describe() -> dict[str, Any]:
    """The facts about this machine that a results file keeps."""
    gpus = nvidia_smi("gpu", "name", "memory.total", "driver_version")
    return {
        "tokenpace": version("tokenpace"),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "os": platform.platform(),
        "cpu": _cpu_info("model name") or _sysctl("-n", "machdep.cpu.brand_string") or platform.machine(),
        "cores": ceil(cpu.cpu_capacity()),
        "cpu_cache_bytes": cpu_cache_bytes(),
        "memory_bytes": _memory_limit(),
        "gpus": [{"name": name, "memory_bytes": int(mib) << 20 if mib.isdigit() else None} for name, mib, _ in gpus],
        "driver": gpus[0][2] if gpus else None,
        "load_average": round(psutil.getloadavg()[0], 2),
    }


def cache_folder() -> Path:
    """Return the folder that keeps what has been measured of this machine."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenpace")
    return Path(os.environ.get("TOKENPACE_CACHE") or usual).expanduser()


def git_commit() -> str | None:
    """The commit of the working folder, with "-dirty" if a tracked file differs from it."""
    return _output("git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*") or None


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *(available for _, available in cgroups.memory_limits())])


def oom_kills() -> int | None:
    """How many processes Linux has killed for lack of memory since it started. Other systems do not say."""
    found = re.search(r"^oom_kill (\d+)", _text(Path("/proc/vmstat")), re.MULTILINE)
    return int(found[1]) if found else None


def usable_cores() -> int:
    return len(cpu.usable_cores())


def physical_cores() -> int:
    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


def cpu_quota() -> float | None:
    """How many cores' worth of time a CPU quota allows, if that is less than the usable cores."""
    capacity = cpu.cpu_capacity()
    return capacity if capacity < usable_cores() else None


def cpu_cache_bytes() -> int | None:
    """The size of the CPU's last level of cache, over all its instances."""
    folders = Path("/sys/devices/system/cpu").glob("cpu*/cache/index*")
    caches = {tuple(_text(folder / name) for name in ("level", "shared_cpu_list", "size")) for folder in folders}
    last = [int(size[:-1]) << 10 for level, _, size in caches if level == max(caches)[0] and size.endswith("K")]
    apple = re.findall(r"hw\.(?:l3cachesize|perflevel\d\.l2cachesize): (\d+)", "" if last else _sysctl("hw"))
    return sum(last) or sum(map(int, apple)) or None


def emulated_dtypes() -> list[str]:
    """The dtypes that this CPU has no instructions for, as far as it tells."""
    flags = (_cpu_info("flags") or _cpu_info("Features")).split()
    flags = flags or re.findall(r"(FEAT_\w+|avx\w+): 1", _sysctl("hw.optional"))
    return [dtype for dtype, native in _NATIVE.items() if flags and not native.intersection(flags)]


def nvidia_smi(subject: str, *fields: str) -> list[list[str]]:
    """Ask nvidia-smi for these fields of each GPU or process. There are no rows where it is missing."""
    lines = _output("nvidia-smi", f"--query-{subject}={','.join(fields)}", "--format=csv,noheader,nounits")
    rows = [line.rsplit(", ", len(fields) - 1) for line in lines.splitlines()]
    return [row for row in rows if len(row) == len(fields)]


def _memory_limit() -> int:
    """The machine's memory, or this process's share of it."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in cgroups.memory_limits())])


def _cpu_info(key: str) -> str:
    found = re.search(rf"^{key}\s*:(.*)", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1].strip() if found else ""


def _sysctl(*arguments: str) -> str:
    return _output("sysctl", *arguments) if platform.system() == "Darwin" else ""


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
