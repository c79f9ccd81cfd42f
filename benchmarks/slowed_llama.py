"""A Llama whose decoding takes a known time longer. It is loaded as a model's own code.

Every so many steps of a request (the config's `every`), it spins for `slowdown` times as long as a step takes. With
`at_random`, it does so as often, but on steps that differ from trial to trial.
"""

from collections import deque
from functools import wraps
from random import SystemRandom
from statistics import median
from time import thread_time
from typing import Any

from transformers import LlamaForCausalLM

from tokenpace.engines.stopwatch import Stopwatch

_pause, _seconds_pausing = Stopwatch.pause, [0.0]


def _counted_pause(*arguments: Any, **options: Any) -> None:
    before = thread_time()
    _pause(*arguments, **options)
    _seconds_pausing[0] += thread_time() - before


Stopwatch.pause = _counted_pause


def now() -> float:
    """This thread's CPU time, less what it spent on handing over. That is off the stopwatch, and no part of a step."""
    return thread_time() - _seconds_pausing[0]


class SlowedLlama(LlamaForCausalLM):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._step_began, self._steps = 0.0, 0
        self._recent_steps: deque[float] = deque(maxlen=config.every)

    @wraps(LlamaForCausalLM.forward)
    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = super().forward(*arguments, **options)
        if options["input_ids"].shape[1] == 1:
            self._recent_steps.append(now() - self._step_began)
            self._steps += 1
            place = SystemRandom().randrange(self.config.every) if self.config.at_random else self._steps
            if place % self.config.every == 0:
                until = thread_time() + self.config.slowdown * median(self._recent_steps)
                while thread_time() < until:
                    pass
        else:
            self._steps = 0
        self._step_began = now()
        return output
