"""A GPU that overflows into main memory under WSL2, with a stand-in for NVML."""

from types import SimpleNamespace

import pynvml
import pytest
from hosted import job

from tokenpace.errors import MeasureError
from tokenpace.meters import gpus
from tokenpace.records import Loaded
from tokenpace.worker.host import Host
from tokenpace.worker.protocol import Load

GIB = 1 << 30


@pytest.fixture
def memory(monkeypatch, tmp_path):
    """The memory of the one GPU of a machine under WSL2."""
    memory = SimpleNamespace(total=24 * GIB, free=2 * GIB)
    monkeypatch.setattr(gpus, "WSL_GPU", tmp_path)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: memory)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: 0)
    return memory


@pytest.mark.parametrize("device", ["cuda:0", "CUDA0", "cuda"])
def test_a_trial_that_fills_the_gpu_is_out_of_memory(memory, device):
    host = Host(lambda _: None)
    host.answer(Load("a", engine="scripted_engine", settings={"model": "any", "device": device}))
    assert host.answer(job()).readings
    memory.free = GIB // 4
    with pytest.raises(MeasureError) as failure:
        host.answer(job())
    assert failure.value.status == "out_of_memory"


def test_a_peak_beyond_the_gpus_size_shows_after_it_was_freed(memory):
    peak = {"peak_memory_bytes": 30 * GIB}
    assert "30.0 GiB" in gpus.overflow(Loaded({}, hardware="cuda:0", memory_kind="cuda"), peak)
    assert not gpus.overflow(Loaded({}, hardware="cuda:0", memory_kind="host_rss"), peak)


def test_a_full_gpu_is_no_fault_on_the_cpu_or_outside_wsl(memory, monkeypatch, tmp_path):
    memory.free = 0
    assert not gpus.overflow(Loaded({}, hardware="cpu"), {})
    monkeypatch.setattr(gpus, "WSL_GPU", tmp_path / "absent")
    assert not gpus.overflow(Loaded({}, hardware="cuda:0"), {})
