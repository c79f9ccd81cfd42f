"""Feeds passages through the model as mlx-lm's `generate_step` does, but several at once.

That function takes one sequence, and mlx-lm's batched loop cannot quantize its cache.
"""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.generate import generation_stream, maybe_quantize_kv_cache, wired_limit
from mlx_lm.models.cache import make_prompt_cache

from tokenpace.engines.passages import Batch
from tokenpace.engines.predictions import Distribution


def end_tokens(engine: Any) -> set[int]:
    return set(engine.eos)


def decode(engine: Any, batch: Batch) -> None:
    model, options, caches = engine.model, engine.options, make_prompt_cache(engine.model)

    def forward(tokens: Any) -> Any:
        logits = model(tokens, cache=caches)
        if "kv_bits" in options:
            maybe_quantize_kv_cache(caches, options["quantized_kv_start"], options["kv_group_size"], options["kv_bits"])
        return logits

    def step(tokens: list[int]) -> list[int]:
        logits = np.array(forward(mx.array(tokens)[:, None])[:, -1].astype(mx.float32))
        return batch.advance(lambda row: Distribution.of_logits(logits[row]))

    with wired_limit(model, [generation_stream]), mx.stream(generation_stream):
        # The prompt's last token is a step of decoding.
        all_but_last, size = mx.array(batch.prompts)[:, :-1], options["prefill_step_size"]
        for start in range(0, batch.width - 1, size):
            forward(all_but_last[:, start : start + size])
            mx.eval([cache.state for cache in caches])
        tokens = [prompt[-1] for prompt in batch.prompts]
        for _ in range(batch.steps):
            tokens = step(tokens)
