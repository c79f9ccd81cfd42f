"""Setup functions that plant a known time or allocation in a model. They run in the worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from time import perf_counter, sleep
from typing import Any

ENGINES = ("transformers", "mlx")
# The prompt's length tells `Marks` what to plant. The allocation comes first, so a peak that is not reset hides it.
ALLOCATING_PROMPT, PACED_PROMPT = 8, 16
_HOLD_SECONDS = 0.05  # Some systems keep no peak, and their memory is sampled.


def library(engine: str) -> Any:
    """Import the module that drives this engine's library directly."""
    return import_module(f"tokenpace.doctor.verify.on_{engine}")


def wait_until(moment: float) -> None:
    """Spin, since a sleep may overshoot by milliseconds."""
    while perf_counter() < moment:
        pass


@dataclass
class Delay:
    """Makes each pass of the model take so many seconds longer."""

    engine: str
    seconds: float

    def __call__(self, model: Any) -> None:
        library(self.engine).wrap_forward(model, self._around)

    @contextmanager
    def _around(self, tokens: int) -> Iterator[None]:
        wait_until(perf_counter() + self.seconds)
        yield


@dataclass
class Marks:
    """Allocates memory during one prompt's prefill, and makes another prompt's tokens arrive at set times."""

    engine: str
    ttft_s: float
    tpot_s: float
    allocation_bytes: int

    def __call__(self, model: Any) -> None:
        self._model = model
        library(self.engine).wrap_forward(model, self._around)

    @contextmanager
    def _around(self, tokens: int) -> Iterator[None]:
        if tokens > 1:  # A request begins. mlx-lm leaves the prompt's last token for a pass of its own.
            self._began, self._seen, self._is_paced = perf_counter(), 0, tokens > ALLOCATING_PROMPT
        self._seen += tokens
        if self._is_paced:
            yield
            # The schedule is absolute, so the model's own time and a brief stall change nothing.
            wait_until(self._began + self.ttft_s + (self._seen - PACED_PROMPT) * self.tpot_s)
        elif tokens > 1:
            held = library(self.engine).allocate(self._model, self.allocation_bytes)
            sleep(_HOLD_SECONDS)
            yield
            del held
        else:
            yield
