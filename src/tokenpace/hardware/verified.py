"""Where time slices have passed `tokenpace doctor --verify`, kept for this machine."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

from tokenpace import environment
from tokenpace.records import Loaded, Settings

_LIBRARIES = ("torch", "transformers", "cuda", "mlx", "mlx-lm")  # those that decide how a device queues its work


def with_verified_pausing(loaded: Loaded) -> Loaded:
    """Mark a variant's pauses as fair, if time slices have passed the self-test on its GPU with its libraries.

    On a CPU the engine knows best: it calls pauses only possible where a variant has more threads than cores.
    """
    is_on_gpu = "device" in loaded.settings and not loaded.is_on_cpu
    with suppress(OSError):
        if loaded.pausing == "possible" and is_on_gpu and _file(loaded.settings, loaded.libraries).exists():
            return replace(loaded, pausing="fair")
    return loaded


def remember(settings: Settings, libraries: dict[str, str], passed: bool) -> bool:
    """Keep a pass, or withdraw an earlier one. Return whether the cache folder could be changed."""
    file = _file(settings, libraries)
    with suppress(OSError):
        if passed:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        else:
            file.unlink(missing_ok=True)
        return True
    return False


def _file(settings: Settings, libraries: dict[str, str]) -> Path:
    """Return the file whose presence stands for a pass. It is named for the machine, as many may share a home."""
    machine = environment.describe()
    facts = [settings.get("engine"), settings["device"], os.environ.get("CUDA_VISIBLE_DEVICES")]
    facts += [libraries.get(name) for name in _LIBRARIES]
    facts += [machine[key] for key in ("tokenpace", "os", "cpu", "cores", "memory_bytes", "gpus", "driver")]
    return environment.cache_folder() / f"slices-{blake2b(json.dumps(facts).encode(), digest_size=8).hexdigest()}"
