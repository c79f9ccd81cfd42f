"""A recipe for MLX: a script that loads the model with mlx-lm and generates as the engine does."""

from typing import Any

from tokenpace.tuning.recipes.python_code import EXAMPLE_PROMPT, Code, Source, call, dtype_name

SETTINGS = {
    "model",
    "revision",
    "trust_remote_code",
    "device",
    "dtype",
    "quantization",
    "kv_cache",
    "prefill_step_size",
}
_KV_BITS = {"quantized": 8, "int8": 8, "int4": 4}


def script(source: Source) -> list[str]:
    asked, in_effect, batch = source.asked, source.in_effect, int(source.case.batch_size or 1)
    files = {key: asked[key] for key in ("revision", "trust_remote_code") if asked.get(key)}
    casts = asked.get("dtype", "auto") != "auto"
    lines = ["import mlx.core as mx", *["from mlx.utils import tree_flatten"] * casts]
    if asked.get("device") == "cpu":
        lines += ["", "mx.set_default_device(mx.cpu)  # mlx-lm makes its stream as it is imported", ""]
    lines += ["import mlx_lm", "", call("model, tokenizer = mlx_lm.load", asked["model"], options=files)]
    if casts:
        lines += [
            "may_cast = getattr(model, 'cast_predicate', lambda _: True)  # Some routers stay in float32.",
            "for name, weight in tree_flatten(model.parameters()):",
            "    if may_cast(name) and mx.issubdtype(weight.dtype, mx.floating):",
            f"        model.load_weights([(name, weight.astype(mx.{dtype_name(asked['dtype'])}))], strict=False)",
        ]
    if (scheme := asked.get("quantization", "none")) != "none":
        bits = int(scheme[3:]) if scheme.startswith("int") else None
        mode = {"mode": "affine" if bits else scheme}
        lines.append(call("mlx_lm.utils.quantize_model", Code("model"), {}, None, bits, options=mode))
    options: dict[str, Any] = {"max_tokens": source.case.generation_tokens}
    options["prefill_step_size"] = in_effect["prefill_step_size"]
    if (cache := asked.get("kv_cache", "dynamic")) != "dynamic":
        options |= {"kv_bits": _KV_BITS[cache], "kv_group_size": 64, "quantized_kv_start": 0}
    if batch > 1:
        options |= {"completion_batch_size": batch, "prefill_batch_size": batch}
        generate = f"mlx_lm.batch_generate(model, tokenizer, [prompt] * {batch}, **options).texts[0]"
    else:
        generate = "mlx_lm.generate(model, tokenizer, prompt, **options)"
    prompt = f"prompt = tokenizer.encode({EXAMPLE_PROMPT!r})"
    return [*lines, call("options = dict", options=options), "", prompt, f"print({generate})"]
