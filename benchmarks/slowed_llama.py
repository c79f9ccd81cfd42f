"""A Llama whose every step takes a known share longer. Loaded as a model's own code."""

from functools import wraps
from time import perf_counter
from typing import Any

from transformers import LlamaForCausalLM


class SlowedLlama(LlamaForCausalLM):
    _mark = 0.0

    def generate(self, *arguments: Any, **options: Any) -> Any:
        self._mark = perf_counter()
        return super().generate(*arguments, **options)

    @wraps(LlamaForCausalLM.forward)
    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = super().forward(*arguments, **options)
        now = perf_counter()
        # Since the last step ended, so that the time between steps is stretched too.
        until = now + self.config.slowdown * (now - self._mark)
        while perf_counter() < until:
            pass
        self._mark = perf_counter()
        return output
