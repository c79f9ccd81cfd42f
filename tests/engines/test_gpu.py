"""The paths that need an accelerator. Run them with `pytest -m gpu`."""

import pytest
import torch
from helpers import SMOL, cli_json, value

import tokenpace

pytestmark = pytest.mark.gpu
GPUS = torch.cuda.device_count()
KIND = "cuda" if GPUS else "mps" if torch.backends.mps.is_available() else None
any_gpu = pytest.mark.skipif(not KIND, reason="needs CUDA or MPS")
cuda = pytest.mark.skipif(not GPUS, reason="needs CUDA")
SMALL = {"prompt_tokens": 32, "generation_tokens": 8, "num_trials": 2}


@any_gpu
def test_the_gpu_is_chosen_and_each_case_has_its_own_peak(tiny):
    summary = tokenpace.run(tiny(), batch_size="512,1", **SMALL)
    large, small = summary.rows
    assert small["memory_kind"] == KIND and small["settings"]["device"].startswith(KIND)
    weights = summary.to_dict()["variants"][0]["weights_bytes"]
    assert weights <= value(small, "peak_memory_bytes") < value(large, "peak_memory_bytes")


@any_gpu
@pytest.mark.parametrize("setting", ["device=cpu", "kv_cache=static", "batching=continuous", "compile=true"])
def test_counts_and_tokens_match_the_plain_gpu_run(tiny, setting):
    summary = tokenpace.run(tiny(), variant=["name=plain", setting], batch_size=2, **SMALL)
    assert [row["counts"]["generated_tokens"] for row in summary.rows] == [16, 16]
    assert summary.to_dict()["findings"][0]["outputs"]["token_share"] > 0.5


@cuda
def test_running_out_of_gpu_memory_costs_one_row(tiny):
    settings = {"logits": "all", "load.vocab_size": 1_000_000}
    options = SMALL | {"prompt_tokens": 256, "batch_size": "1,4096,2"}
    rows = tokenpace.run(tiny(), random_weights=True, set=settings, **options).rows
    assert [row["status"] for row in rows] == ["ok", "out_of_memory", "ok"]


@cuda
def test_int4_shrinks_the_weights(tiny):
    settings = {"load.hidden_size": 1024, "load.intermediate_size": 1024, "dtype": "bfloat16"}
    summary = tokenpace.run(tiny(), random_weights=True, set=settings, vary="quantization=none,int4", **SMALL)
    plain, packed = summary.to_dict()["variants"]
    assert summary.exit_code == 0 and packed["weights_bytes"] < 0.7 * plain["weights_bytes"]


@pytest.mark.skipif(GPUS < 2, reason="needs two CUDA GPUs")
def test_a_model_spreads_over_gpus(tiny):
    settings = {"load.num_hidden_layers": 16, "load.hidden_size": 1024}
    summary = tokenpace.run(tiny(), random_weights=True, set=settings, device="cuda:all", **SMALL)
    (row,) = summary.rows
    assert "," in row["settings"]["device"]
    assert value(row, "peak_memory_bytes") >= summary.to_dict()["variants"][0]["weights_bytes"]


@any_gpu
def test_a_run_stays_under_the_gpus_limits_and_near_what_fit_expects():
    sizes = ["-p", "2048", "-g", "8", "-b", "4"]
    (row,) = cli_json("run", SMOL, *sizes, "-n", "2")["rows"]
    assert 0 < value(row, "bandwidth_use") <= 1 and 0 < value(row, "compute_use") <= 1
    assert cli_json("fit", SMOL, *sizes)["peak_memory_bytes"] == pytest.approx(
        value(row, "peak_memory_bytes"), rel=0.15
    )


@pytest.mark.skipif(GPUS < 2, reason="needs two CUDA GPUs")
@pytest.mark.parametrize("pipeline", [False, True])
def test_two_ranks_on_nccl_give_the_unsharded_tokens(tiny, pipeline):
    summary = tokenpace.run(tiny(), variant=["ranks=1", {"ranks": 2, "pipeline": pipeline}], **SMALL)
    assert summary.to_dict()["findings"][0]["outputs"]["token_share"] > 0.5
    assert summary.rows[1]["memory_kind"] == "cuda" and len(summary.rows[1]["rank_peak_bytes"]) == 2


@any_gpu
def test_the_peak_holds_a_brief_spike():
    from tokenpace.engines.transformers import devices

    meter = devices.memory_meter([torch.device(KIND, 0)])[1]
    torch.zeros(1, device=KIND)
    meter.start()
    torch.empty(1 << 28, dtype=torch.uint8, device=KIND)
    assert meter.stop()["peak_memory_bytes"] >= 1 << 28
