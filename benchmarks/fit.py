"""The peak memory that `tokenpace fit` expects, beside what `tokenpace run` measures.

Target: within 15%, over at least three architectures and a tenfold range of sizes.
Name architectures on the command line to run only those.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
EXPERTS = {"num_local_experts": 16, "num_experts_per_tok": 4}
SMALL = {"vocab_size": 8192}
LATENT = {"n_routed_experts": 16, "moe_intermediate_size": 256, "num_experts_per_tok": 4, "q_lora_rank": 256}
# A Hub id, or an architecture to give random weights; then the dtype, and each case's -p, -g and -b.
MODELS = [
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16", [(64, 8, 1), (2048, 2, 6)]),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", "float32", [(1536, 4, 2)]),
    ("openai-community/gpt2", "float32", [(768, 4, 8)]),
    (("qwen3", (1024, 3072, 28, 16, 8, 128), {"tie_word_embeddings": True}), "bfloat16", [(3072, 2, 2)]),
    (("mistral", (4096, 14336, 8, 32, 8, 128), {"sliding_window": 512}), "float32", [(768, 2, 2)]),
    (("gpt_oss", (1024, 1024, 8, 32, 8, 64), EXPERTS), "bfloat16", [(1024, 2, 3)]),
    # These have no formula: `fit` runs their skeletons.
    (("qwen3_5_text", (512, 1536, 8, 4, 2, 128), SMALL), "float32", [(768, 2, 4)]),
    (("lfm2", (512, 3072, 6, 8, 4, 64), SMALL | {"full_attn_idxs": [2, 5]}), "float32", [(1536, 2, 3)]),
    (("mamba2", (512, 0, 4, 0, 0, 64), SMALL | {"num_heads": 16, "n_groups": 1}), "float32", [(1536, 2, 2)]),
    (("deepseek_v3", (512, 1536, 4, 8, 8, 64), SMALL | LATENT), "float32", [(1536, 2, 3)]),
    (
        ("gemma4_text", (512, 2048, 6, 4, 2, 128), SMALL | {"vocab_size_per_layer_input": 8192}),
        "float32",
        [(2048, 2, 3)],
    ),
]


def tokenpace(*arguments: object) -> dict:
    command = [sys.executable, "-m", "tokenpace", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def folder_for(kind: str, sizes: tuple[int, ...], more: dict, scratch: Path) -> Path:
    (scratch / kind).mkdir()
    config = {"model_type": kind, **dict(zip(KEYS, sizes, strict=True)), **more}
    (scratch / kind / "config.json").write_text(json.dumps(config))
    return scratch / kind


def compare(source: str | tuple, dtype: str, cases: list[tuple[int, int, int]], scratch: Path) -> None:
    is_real = isinstance(source, str)
    model = source if is_real else folder_for(*source, scratch)
    for prompt, generation, batch in cases:
        options = [model, "--dtype", dtype, "-p", prompt, "-g", generation, "-b", batch]
        expected = tokenpace("fit", *options)["peak_memory_bytes"]
        method = ["-n", 1, "--warmup", 0, "-o", scratch / "run.jsonl", *["--random-weights"] * (not is_real)]
        (row,) = tokenpace("run", *options, *method)["rows"]
        (scratch / "run.jsonl").unlink()
        measured = row["metrics"]["peak_memory_bytes"]["value"]
        figures = f"{expected / 2**20:,.0f} | {measured / 2**20:,.0f} | {expected / measured - 1:+.0%}"
        print(f"| {Path(model).name}, {dtype} | {prompt:,} x {batch} | {figures} |", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        for entry in MODELS:
            if not sys.argv[1:] or entry[0][0] in sys.argv[1:]:
                compare(*entry, Path(folder))
