"""A recipe for transformers: a script that loads the model and generates as the engine does."""

from typing import Any

from tokenpace.tuning.recipes.python_code import EXAMPLE_PROMPT, Code, Source, call, dtype_name

SETTINGS = {
    *("model", "tokenizer", "revision", "trust_remote_code", "device", "dtype", "threads", "attention", "kernels"),
    *("quantization", "quantize_activations", "kv_cache", "compile", "prefill_step_size", "logits"),
    *("load.*", "generate.*"),
}


def script(source: Source) -> list[str]:
    asked, in_effect, batch = source.asked, source.in_effect, int(source.case.batch_size or 1)
    files = {key: asked[key] for key in ("revision", "trust_remote_code") if asked.get(key)}
    own_files = {key: value for key, value in files.items() if key != "revision" or "tokenizer" not in asked}
    torchao, quantization = _quantization(source)
    compiling = ["compiling = transformers.CompileConfig()", "compiling._compile_all_devices = True  # a CPU too"]
    tokenizer = asked.get("tokenizer", asked["model"])
    return [
        "import torch",
        "import transformers",
        *([f"from torchao.quantization import {torchao}"] if torchao else []),
        "",
        f"torch.set_num_threads({int(in_effect['threads'])})",
        call("tokenizer = transformers.AutoTokenizer.from_pretrained", tokenizer, options=own_files),
        call(
            "model = transformers.AutoModelForCausalLM.from_pretrained",
            asked["model"],
            options=files | _loading(source) | quantization | source.family("load."),
        ),
        "# The checkpoint's own config may switch on sampling or penalties, which were not measured.",
        "eos = model.generation_config.eos_token_id",
        "model.generation_config = transformers.GenerationConfig(eos_token_id=eos)",
        *(compiling if asked.get("compile") else []),
        call("options = dict", options=_generating(source)),
        "",
        f"inputs = tokenizer([{EXAMPLE_PROMPT!r}]{f' * {batch}' * (batch > 1)}, return_tensors='pt').to(model.device)",
        "print(tokenizer.decode(model.generate(**inputs, **options)[0]))",
    ]


def _loading(source: Source) -> dict[str, Any]:
    in_effect = source.in_effect
    return {
        "dtype": Code(f"torch.{dtype_name(in_effect['dtype'])}"),
        "device_map": "auto" if "," in in_effect["device"] else in_effect["device"],
        "attn_implementation": source.asked.get("attention", in_effect["attention"]),
        "use_kernels": source.asked.get("kernels", False),
    }


def _quantization(source: Source) -> tuple[str | None, dict[str, Any]]:
    """The class to import from torchao, if any, and the option that quantizes the weights as they load."""
    scheme = source.asked.get("quantization", "none")
    if scheme == "none":
        return None, {}
    if scheme == "mxfp4-dequantize":
        return None, {"quantization_config": Code("transformers.Mxfp4Config(dequantize=True)")}
    name, arguments = {
        ("int8", False): ("Int8WeightOnlyConfig", ""),
        ("int8", True): ("Int8DynamicActivationInt8WeightConfig", ""),
        ("int4", False): ("Int4WeightOnlyConfig", "int4_packing_format='tile_packed_to_4d'"),
    }[scheme, source.asked.get("quantize_activations", False)]
    return name, {"quantization_config": Code(f"transformers.TorchAoConfig({name}({arguments}))")}


def _generating(source: Source) -> dict[str, Any]:
    asked = source.asked
    options: dict[str, Any] = {"max_new_tokens": source.case.generation_tokens, "do_sample": False, "use_cache": True}
    if (cache := asked.get("kv_cache", "static" if asked.get("compile") else "dynamic")) != "dynamic":
        options["cache_implementation"] = cache
    options |= {"compile_config": Code("compiling")} if asked.get("compile") else {"disable_compile": True}
    if "prefill_step_size" in asked:
        options["prefill_chunk_size"] = asked["prefill_step_size"]
    if asked.get("logits") == "all":
        options["logits_to_keep"] = 0
    return options | source.family("generate.")
