"""The MLX engine for a model object that the caller has already loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import mlx.core as mx

from tokenpace.engines import Progress
from tokenpace.engines.mlx.engine import MlxEngine, generating_model
from tokenpace.engines.objects import UNKNOWN_WORK
from tokenpace.engines.text import Text
from tokenpace.meters import Meter
from tokenpace.records import Settings


@contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """Put a model in evaluation mode, and afterwards leave it as it was found."""
    modes = [(module, module.training) for module in generating_model(model, "the model object").modules()]
    model.eval()
    try:
        yield
    finally:
        for module, was_training in modes:  # Each sets its children too, and they come after it.
            module.train(was_training)


class AdoptedEngine(MlxEngine):
    def _load(self, settings: Settings, progress: Progress) -> None:
        self.model = settings["model"].value
        self.text = Text(settings, self.notices)
        mx.eval(self.model.parameters())
        self._finish(asdict(self.model.args))
        # Pausing patches the layers' class, which variants in one process share. A peak would hold the other variants.
        self.loaded = replace(self.loaded, pausing=None, memory_kind=None, shape=UNKNOWN_WORK)

    def meters(self) -> list[Meter]:
        return []
