"""The candidates that tune finds, and those that it is given."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import require

from tokenpace import InputError, environment
from tokenpace.engines import mlx
from tokenpace.engines.llama_cpp import levels
from tokenpace.engines.llama_cpp.model import Model
from tokenpace.errors import MeasureError
from tokenpace.plan.build import build
from tokenpace.tuning import search_space
from tokenpace.tuning.candidates import with_candidates
from tokenpace.tuning.options import TunePlan


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch):
    monkeypatch.setattr(environment, "physical_cores", lambda: 16)
    monkeypatch.setattr(environment, "emulated_dtypes", lambda: ["bfloat16"])
    monkeypatch.setattr("tokenpace.meters.cpu.cpu_capacity", lambda: 16)
    monkeypatch.setattr(search_space, "find_spec", lambda name: name == "torchao")
    monkeypatch.setattr(search_space, "which", lambda name: name)
    monkeypatch.setattr(mlx, "missing", lambda: None)


def worked_out(config=None, **options):
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(config or {"dtype": "bfloat16"}))
    plan, variants = with_candidates(build(TunePlan, {"model": "model"} | options))
    return plan, {one.name: one.settings for one in variants}


def test_a_cpu_gets_each_kind_of_setting_and_no_two_candidates_are_alike():
    plan, found = worked_out(device="cpu")
    assert next(iter(found.items())) == (
        "dtype=bfloat16",
        {"model": "model", "engine": "transformers", "device": "cpu"},
    )
    varied = {key for settings in found.values() for key in settings}
    assert varied >= {"dtype", "quantization", "attention", "compile", "kv_cache", "threads"}
    assert len({json.dumps(settings, sort_keys=True) for settings in found.values()}) == len(found) <= 64
    assert plan.builds_on["dtype=float32 threads=4"] == ["dtype=float32 threads=8"]
    assert "quantization=int8 dtype=float32 compile=true" in found.keys() - plan.builds_on.keys()
    assert "engine=mlx" not in plan.builds_on and "quantization=int4" not in found and not plan.left_out


def test_threads_are_halved_from_the_cpu_quota(monkeypatch):
    monkeypatch.setattr("tokenpace.meters.cpu.cpu_capacity", lambda: 4.5)
    assert {one.get("threads") for one in worked_out(device="cpu")[1].values()} == {None, 2}


def test_a_gpu_gets_no_threads_and_no_float32():
    _, found = worked_out(device="cuda", engine="transformers")
    assert {"dtype=float16", "quantization=int4 compile=true"} <= found.keys()
    assert not any("threads" in name or "float32" in name or "mlx" in name for name in found)


def test_what_the_user_fixes_stays_fixed_and_an_engine_that_lacks_it_is_left_out():
    plan, found = worked_out(device="cpu", dtype="fp32", threads=3)
    assert {(one["dtype"], one["threads"]) for one in found.values()} == {("float32", 3)}
    assert [one.name for one in plan.left_out] == ["engine=mlx"] and "threads" in plan.left_out[0].reason


def test_a_patch_for_transformers_is_not_given_to_mlx():
    Path("fuse.py").write_text("def patch(model): pass")
    plan, found = worked_out(set={"setup": "fuse.py:patch"})
    assert {one["engine"] for one in found.values()} == {"transformers"}
    assert [one.name for one in plan.left_out] == ["engine=mlx"] and "setup=" in plan.left_out[0].reason


def test_a_quantized_checkpoint_is_not_quantized_again():
    _, found = worked_out({"quantization_config": {"quant_method": "awq"}}, device="cuda", engine="transformers")
    assert not any({"quantization", "dtype"} & settings.keys() for settings in found.values())


def test_combinations_that_an_engine_lacks_are_left_out_with_a_note():
    plan, found = worked_out(vary=["engine=transformers,mlx", "quantization=none,int6", "threads=1,2"])
    assert list(found) == [
        *(f"engine=transformers quantization=none threads={count}" for count in (1, 2)),
        *(f"engine=mlx quantization={scheme}" for scheme in ("none", "int6")),
    ]
    notes = {one.name: one.reason for one in plan.left_out}
    assert "not 'int6'" in notes["engine=transformers quantization=int6 threads=1"]
    assert "races without it" in notes["threads for engine=mlx quantization=none"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": "atention=sdpa,eager"}, "Did you mean 'attention'"),
        ({"variant": ["dtype=fp32", "dtype=fp16", "dtyp=bf16"]}, "Did you mean 'dtype'"),
        ({"vary": "dtype=fp32,int3"}, "only one candidate .dtype=int3"),
        ({"vary": {"threads": list(range(1, 66))}}, "the limit is 64"),
        ({"baseline": "float32"}, "picks among the variants that you give"),
    ],
)
def test_a_mistake_is_an_error_and_not_a_note(options, message):
    with pytest.raises(InputError, match=message):
        worked_out(**options)


def test_a_note_keeps_no_secret():
    plan, _ = worked_out(variant=["env.HF_TOKEN=hf_secret1"], vary="dtype=fp32,fp16,int3")
    assert plan.left_out and "hf_secret1" not in str(plan.left_out)


def test_a_gguf_file_gets_lower_levels_in_one_folder_made_only_of_that_very_file(gguf):
    require(program := shutil.which("llama-quantize"), "llama-quantize")
    shutil.copy(gguf, "tiny.gguf")
    plan, found = worked_out(model="tiny.gguf", gguf_folder="made")
    level = plan.levels[0]
    assert found["quantization=Q8_0 kv_cache=q8_0"]["model"] == level.path and not Path("made").exists()
    levels.make(level, program, 60)
    assert Model([Path(level.path)]).quantization() == "Q8_0" and list(Path("made").iterdir()) == [Path(level.path)]
    assert "Q8_0" not in [one.name for one in worked_out(model=level.path)[0].levels]

    os.utime("tiny.gguf", (0, 0))
    newer = worked_out(model="tiny.gguf", gguf_folder="made")[0].levels[0]
    Path("tiny.gguf").write_bytes(b"not a model")
    with pytest.raises(MeasureError, match="llama-quantize failed"):
        levels.make(newer, program, 60)
    assert newer.path != level.path and list(Path("made").iterdir()) == [Path(level.path)]
