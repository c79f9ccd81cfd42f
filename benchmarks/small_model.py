"""A model of 15 million parameters, for benchmarks that need many runs."""

import json
import shutil
from pathlib import Path

CONFIG = {
    "model_type": "llama",
    "auto_map": {"AutoModelForCausalLM": "slowed_llama.SlowedLlama"},
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 8192,
    "slowdown": 0.0,
}


def small_model(folder: Path) -> dict[str, object]:
    """Writes it, and returns the options that measure it."""
    (folder / "config.json").write_text(json.dumps(CONFIG))
    shutil.copy(Path(__file__).with_name("slowed_llama.py"), folder)
    settings = {"model": folder, "random_weights": True, "trust_remote_code": True}
    return settings | {"prompt_tokens": 64, "generation_tokens": 8}
