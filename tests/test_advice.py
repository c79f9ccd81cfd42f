"""`fit`, `doctor`, and the warnings about the machine."""

import json
import os
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import transformers
from helpers import SMOL, cli

from tokenpace import InputError, environment
from tokenpace.advice import fit
from tokenpace.engines.quiet import wait_until_quiet
from tokenpace.machine import disturbances
from tokenpace.plan.build import validate
from tokenpace.plan.options import FitOptions
from tokenpace.records import Limits, Loaded
from tokenpace.report import terminal
from tokenpace.report.advice import fit_layout


@pytest.fixture
def fitted(monkeypatch):
    """In this process, and on a device of known speed."""
    monkeypatch.setattr(
        fit, "call_in_worker", lambda _, module, name, *given: getattr(import_module(module), name)(*given)
    )
    monkeypatch.setattr(fit, "limits_of", lambda device, _: Limits(device, 1e12, {"float32": 1e15}))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=400 << 20))

    def answer(kind, config=None, **options):
        transformers.AutoConfig.for_model(kind, **config or {}).save_pretrained("model")
        return fit.fit("model", validate(FitOptions, {"dtype": "bfloat16", "device": "cpu"} | options))

    return answer


def test_fit_downloads_no_weights(tmp_path):
    options = ["--dtype", "float32", "--memory", "500MB", "--json"]
    done = cli("fit", SMOL, *options, env=os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")})
    answer = json.loads(done.stdout)
    assert (answer["weights_bytes"], answer["kv_bytes_per_token"]) == (538_060_032, 46_080)
    assert (done.returncode, answer["fits"], answer["max_batch_size"], answer["max_context"]) == (0, False, 0, 0)
    assert answer["decode_ceiling_tps"] > 0 and answer["peak_memory_bytes"] > answer["weights_bytes"]
    assert sum(path.stat().st_size for path in (tmp_path / "hub").rglob("*")) < 1e6


def test_the_largest_batch_and_context_are_the_last_that_fit(fitted):
    config = {"max_position_embeddings": 1 << 20}  # of Llama-2-7B
    answer = fitted("llama", config, memory="24GiB")
    assert (answer["weights_bytes"], answer["kv_bytes_per_token"]) == (2 * 6_738_415_616, 524_288)
    assert answer["decode_ceiling_tps"] == pytest.approx(1e12 / (2 * 6.607e9 + 576 * 524_288), rel=1e-3)
    for name, most, more in (
        ("batch_size", "max_batch_size", {}),
        ("prompt_tokens", "max_context", {"max_new_tokens": 1}),
    ):
        fits = [fitted("llama", config, memory="24GiB", **more, **{name: answer[most] + n})["fits"] for n in (0, 1)]
        assert fits == [True, False]


def test_a_case_past_the_context_does_not_fit(fitted):
    answer = fitted("llama", memory="1TB", prompt_tokens="4k")
    assert (answer["fits"], answer["max_batch_size"], answer["max_context"]) == (False, 0, 2048)
    assert "does not fit the model's context of 2,048" in terminal.render(fit_layout(answer))


def test_a_quantized_checkpoint_has_the_size_that_it_would_be_loaded_at(fitted):
    sizes = {"num_hidden_layers": 24, "num_local_experts": 32}  # gpt-oss-20b, whose files hold 12.8 GiB
    answer = fitted("gpt_oss", sizes | {"quantization_config": {"quant_method": "mxfp4"}})
    assert answer["weights_bytes"] == pytest.approx(2 * 20.9e9, rel=0.01) and "they are 12.8 GiB" in answer["notes"][0]
    answer = fitted("llama", {"quantization_config": {"quant_method": "awq", "bits": 4}})
    assert answer["weights_bytes"] == pytest.approx(3.89e9, rel=0.01) and "estimate" in answer["notes"][0]
    with pytest.raises(InputError, match="the size of hqq weights"):
        fitted("llama", {"quantization_config": {"quant_method": "hqq"}})


def test_of_an_unknown_architecture_only_the_weights_are_told(fitted):
    answer = fitted("mamba")
    assert (
        answer["weights_bytes"] > 1e8
        and answer["fits"] is answer["kv_bytes_per_token"] is answer["max_context"] is None
    )
    assert "not understood" in terminal.render(fit_layout(answer))


@pytest.mark.parametrize("amount", ["24", "24G", "-1GB", "0GB", "lots"])
def test_memory_needs_its_unit(amount):
    with pytest.raises(InputError, match="such as 24GiB"):
        validate(FitOptions, {"memory": amount})


def test_doctor():
    answer = json.loads(cli("doctor", "--json", env=os.environ | {"PATH": ""}).stdout)
    cpu = answer["devices"][-1]
    assert cpu["device"] == "cpu" and 1e8 < cpu["bandwidth"] < 1e13 and 1e8 < cpu["matmul"]["float32"] < 1e15
    engines = {one["name"]: one for one in answer["engines"]}
    assert engines["transformers"]["found"] and "brew install llama.cpp" in engines["llama.cpp"]["install"]


def test_a_run_warns_of_a_busy_machine_before_it_starts():
    spin = "import time\nwhile time.process_time() < 20: pass"
    hogs = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(environment.usable_cores() // 8 + 1)]
    try:
        done = cli("run", "--engine", "scripted", "-n", "1", "--json")
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()
    assert done.stderr.startswith("[warning] Other processes")
    assert "busy_machine" in {warning["code"] for warning in json.loads(done.stdout)["warnings"]}


def test_other_disturbances(monkeypatch, tmp_path):
    Path("cpu.max").write_text("150000 100000\n")
    Path("nvidia-smi").write_text(
        '#!/bin/sh\ncase $1 in *apps*) echo "GPU-b, 1";; *) echo "GPU-a, 0"; echo "GPU-b, 1";; esac\n'
    )
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(environment, "_CGROUP", tmp_path)
    monkeypatch.setattr(environment, "usable_cores", lambda: 8)
    monkeypatch.setattr(psutil, "sensors_battery", lambda: SimpleNamespace(power_plugged=False))
    found = {notice.code: notice.message for notice in disturbances.found()}
    assert "allows 1.5 of the 8 cores" in found["cpu_quota"] and "GPU 1:" in found["shared_gpu"] and found["on_battery"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    Path("cpu.max").write_text("max 100000\n")
    assert not {"shared_gpu", "cpu_quota"} & {notice.code for notice in disturbances.found()}


def test_only_a_dtype_that_the_cpu_lacks_is_emulated(monkeypatch):
    monkeypatch.setattr(environment, "_cpu_info", lambda _: "avx2 f16c avx512_bf16")
    on = [("cpu", "float16"), ("cpu", "bfloat16"), ("cpu", "float32"), ("cuda:0", "float16")]
    warned = [len(disturbances.of_variant(Loaded({}, hardware=device, arithmetic=dtype))) for device, dtype in on]
    assert warned == [1, 0, 0, 0]


def test_the_next_trial_waits_for_spinning_threads_but_not_for_ever():
    start = time.monotonic()
    wait_until_quiet(lambda: min(time.monotonic(), start + 0.2), 0.01)
    assert time.monotonic() >= start + 0.2
    wait_until_quiet(time.monotonic, 0.01)
