"""Recipes are run as they are printed, and held against what the engines themselves do."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import made_header, require
from hosted import Hosted

from tokenpace.engines.llama_cpp.command import Command
from tokenpace.plan import grid
from tokenpace.plan.build import build
from tokenpace.plan.options import RunPlan
from tokenpace.records import Case, Loaded, Run, Variant
from tokenpace.tuning.recipes import recipe

NASTY = "a b'\"; $(touch owned) `touch owned`\nEND\ntouch owned \\ 模型"
IN_EFFECT = {"device": "cpu", "dtype": "float32", "threads": 1, "attention": "sdpa"}


def recipe_of(asked, in_effect, case=Case(8, 6, 1), **options):  # noqa: B008
    header = made_header([case], command="tune", levels=[], **options)
    run = Run(replace(header, experiment=replace(header.experiment, variants=[Variant("a", asked)])))
    run.add(Loaded(asked | in_effect, variant="a"))
    return recipe(run, "a")


def pasted(model, engine, case=Case(8, 6, 1), **settings):  # noqa: B008
    """Load a model in its engine, and also by its recipe. Returns the engine, and the recipe's variables."""
    hosted = Hosted(model, engine, **settings)
    asked = {key.replace("__", "."): value for key, value in settings.items()}
    found = recipe_of({"engine": engine, "model": model, "device": "cpu"} | asked, hosted.settings, case)
    assert found.language == "python" and not found.notes
    exec(found.text, names := {})
    return hosted.engine, names


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "bfloat16", "attention": "eager", "kv_cache": "static", "prefill_step_size": 4, "logits": "all"},
        {"quantization": "int8", "load__rms_norm_eps": 0.5, "generate__repetition_penalty": 1.5},
        {"quantization": "int8", "quantize_activations": True},
    ],
)
def test_a_transformers_recipe_gives_the_engines_model_and_options(tiny, settings):
    import torch

    engine, names = pasted(tiny(), "transformers", **settings)
    ids = names["inputs"]["input_ids"]
    assert torch.equal(names["model"](ids).logits, engine.model(ids).logits)
    assert names["model"].config._attn_implementation == engine.model.config._attn_implementation
    assert names["options"] == engine.batches._options | {"max_new_tokens": 6}


def test_a_compiling_recipe_has_the_engines_options(tiny):
    from tokenpace.engines.transformers.options import generate_options

    text = recipe_of({"engine": "transformers", "model": tiny(), "compile": True}, IN_EFFECT).text
    exec(text.rpartition("\n")[0], names := {})  # all but the generating, which would take a minute
    own = generate_options({"compile": True})
    assert vars(names["options"].pop("compile_config")) == vars(own.pop("compile_config"))
    assert names["options"] == own | {"max_new_tokens": 6}


@pytest.mark.parametrize(("settings", "batch"), [({"dtype": "float16", "quantization": "int4"}, 1), ({}, 2)])
def test_an_mlx_recipe_gives_the_engines_model_and_options(tiny, settings, batch):
    require(find_spec("mlx_lm"), "the mlx extra")
    import mlx.core as mx

    engine, names = pasted(tiny(), "mlx", Case(8, 6, batch), **settings)
    ids = mx.array([names["prompt"]])
    assert mx.array_equal(names["model"](ids), engine.model(ids))
    assert names["options"].items() >= engine.options.items()


def test_a_llama_cpp_recipe_is_the_engines_own_command(gguf):
    spy = Path("llama server").absolute()
    code = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    spy.write_text(f"#!{sys.executable}\n{code}")
    spy.chmod(0o755)
    settings = {"threads": 3, "kv_cache": "f32", "server_args": f"-fa off --alias {shlex.quote(NASTY)}"}
    hosted = Hosted(gguf, "llama_cpp", **settings)
    hosted.engine._server.stop()
    asked = settings | {"engine": "llama.cpp", "model": gguf, "server": str(spy), "env.GGML_NOTE": NASTY}
    text = recipe_of(asked, hosted.settings, Case(300, 20, 2)).text
    words, variables = json.loads(subprocess.run(["bash", "-c", text], capture_output=True, check=True).stdout)
    command = Command(hosted.settings)
    own = command.words(Path(gguf), 2, 512)[1:]
    private = {"--host": "127.0.0.1", "--port": "{port}"}
    assert dict(zip(words[::2], words[1::2], strict=True)) | private == dict(zip(own[::2], own[1::2], strict=True))
    own_variables = {name: value for name, value in command.variables().items() if name.startswith("LLAMA_ARG_")}
    assert variables.items() >= (own_variables | {"GGML_NOTE": NASTY}).items() and not Path("owned").exists()


def test_variables_and_another_python_go_before_the_script_and_text_stays_text():
    Path("transformers.py").write_text(
        "import os\n"
        "class AutoTokenizer:\n"
        "    def from_pretrained(name):\n"
        "        raise SystemExit(name == os.environ['NOTE'] and 42)\n"
    )
    Path("torch.py").write_text("set_num_threads = id")
    asked = {"engine": "transformers", "model": NASTY, "python": sys.executable, "env.NOTE": NASTY}
    found = recipe_of(asked, IN_EFFECT)
    assert found.language == "shell" and subprocess.run(["bash", "-c", found.text], check=False).returncode == 42
    assert not Path("owned").exists()


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"setup": "patch.py:apply"}, "setup"),
        ({"adapter": "./lora"}, "adapter"),
        ({"batching": "continuous"}, "batching"),
        ({"ranks": 2, "load.variant": "1"}, "ranks"),
        ({"load.x=1); import os; (y": 1}, "import os"),
        ({"engine": "scripted", "model": "a b'$c"}, "engine=scripted"),
    ],
)
def test_a_setting_with_no_recipe_is_named_and_kept_in_a_tokenpace_command(setting, named):
    asked = {"engine": "transformers", "model": "model"} | setting
    found = recipe_of(asked, IN_EFFECT)
    words = shlex.split(found.text)
    assert words[:2] == ["tokenpace", "run"] and named in found.notes[0]
    if "import" not in named:
        given = [value for flag, value in zip(words[2::2], words[3::2], strict=True) if flag == "--set"]
        assert grid.variants(build(RunPlan, {"set": given}))[0].settings == asked


def test_the_tokenpace_command_has_the_prompts_that_speculation_was_tuned_on():
    asked = {"engine": "transformers", "model": "model", "prompt_lookup": 3}
    prompts = {"dataset": "my prompts.jsonl", "chat": True, "samples": 8, "template_arg": {"effort": "low"}}
    words = shlex.split(recipe_of(asked, IN_EFFECT, Case(None, 6, 1), **prompts).text)
    assert words[6:13] == ["--dataset", "my prompts.jsonl", "--samples", "8", "--chat", "--template-arg", "effort=low"]


def test_a_secret_is_left_to_the_user_and_not_run_as_stars():
    found = recipe_of({"engine": "transformers", "model": "model", "env.HF_TOKEN": "***"}, IN_EFFECT)
    assert "***" not in found.text and "env.HF_TOKEN, which is secret" in found.notes[0]
