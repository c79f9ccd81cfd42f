"""A Llama whose decoding takes a known time longer. It is loaded as a model's own code.

Every so many steps of a request (the config's `every`), it spins for `slowdown` times as long as a step takes.
"""

from collections import deque
from functools import wraps
from statistics import median
from time import thread_time  # It stands still while the worker is paused, as the stopwatch does.
from typing import Any

from transformers import LlamaForCausalLM


class SlowedLlama(LlamaForCausalLM):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._step_began, self._steps = 0.0, 0
        self._recent_steps: deque[float] = deque(maxlen=config.every)

    @wraps(LlamaForCausalLM.forward)
    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = super().forward(*arguments, **options)
        if options["input_ids"].shape[1] == 1:
            self._recent_steps.append(thread_time() - self._step_began)
            self._steps += 1
            if self._steps % self.config.every == 0:
                until = thread_time() + self.config.slowdown * median(self._recent_steps)
                while thread_time() < until:
                    pass
        else:
            self._steps = 0
        self._step_began = thread_time()
        return output
