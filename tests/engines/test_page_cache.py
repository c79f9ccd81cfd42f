"""Every engine's weights are in the page cache before its load is timed."""

import os
import shutil
import subprocess
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import require
from hosted import Hosted


def cached_bytes(file):
    return int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output=RES", file]))


@pytest.mark.skipif(not shutil.which("fincore"), reason="needs util-linux's fincore")
@pytest.mark.parametrize("engine", ["transformers", "mlx", "llama_cpp"])
def test_the_clock_starts_with_the_weights_in_memory(tiny, engine, request, monkeypatch):
    require(engine != "mlx" or find_spec("mlx_lm"), "the mlx extra")
    if engine == "llama_cpp":
        model = weights = Path(shutil.copy(request.getfixturevalue("gguf"), "model.gguf"))
    else:
        model = Path(shutil.copytree(tiny(), "model"))
        weights = model / "model.safetensors"
    with weights.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(weights):
        pytest.skip("this file system keeps its files in memory")

    class ClockStarted(Exception):
        pass

    def start_clock():
        raise ClockStarted

    monkeypatch.setattr(import_module(f"tokenpace.engines.{engine}.engine"), "perf_counter", start_clock)
    with pytest.raises(ClockStarted):
        Hosted(model, engine)
    assert cached_bytes(weights) >= weights.stat().st_size
