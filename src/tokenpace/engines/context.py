"""The length of a model's context, by its Hugging Face config."""

from collections.abc import Mapping
from typing import Any

_ORIGINAL = "original_max_position_embeddings"
# Kinds of rope scaling whose `factor` multiplies the context. That of llama3 scales only some frequencies.
_EXTENDING = ("linear", "dynamic", "yarn", "deepseek_yarn", "longrope")


def context_tokens(config: Mapping[str, Any]) -> int | None:
    """Return how many positions a text model takes, with any that rope scaling adds.

    A config may state the extended length, or keep the length from before the scaling, as Qwen2.5's does.
    """
    stated: int | None = config.get("max_position_embeddings") or config.get("n_positions")
    if not stated or str(config.get("model_type")).startswith("gemma3"):  # Its length includes its linear factor.
        return stated
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    tables = [rope, *(table for table in rope.values() if isinstance(table, dict))]  # There may be one a kind of layer.
    extended = [
        int((table.get(_ORIGINAL) or config.get(_ORIGINAL) or stated) * (table.get("factor") or 1))
        for table in tables
        if table.get("rope_type", table.get("type")) in _EXTENDING
    ]
    return max([stated, *extended])
