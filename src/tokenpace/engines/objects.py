"""Models and tokenizers that a caller hands over as objects. They are measured in the caller's own process."""

from collections.abc import Collection
from typing import Any

from tokenpace.errors import InputError
from tokenpace.records import Settings

UNKNOWN_WORK = "a model object may not do the work that its config describes"  # why it has no roofline
_ALWAYS_ALLOWED = ("model", "tokenizer", "engine", "price")


class Object(str):
    """Stands for an object among the settings, where it is shown and saved as a short text in angle brackets."""

    value: Any

    @classmethod
    def of(cls, value: Any, text: str) -> "Object":
        named = cls(f"<{text}>")
        named.value = value
        return named


def has_model_object(settings: Settings) -> bool:
    return isinstance(settings.get("model"), Object)


def engine_of(model: Object) -> str:
    """Return the engine that runs this kind of model."""
    is_mlx = any(kind.__module__.startswith("mlx.") for kind in type(model.value).__mro__)
    return "mlx" if is_mlx else "transformers"


def check_settings(settings: Settings, allowed: Collection[str]) -> None:
    """Refuse the settings that would need the model to be loaded or changed. `allowed` may hold a family's prefix."""
    for key in settings:
        if key not in _ALWAYS_ALLOWED and key.partition(".")[0] not in allowed:
            raise InputError(
                f"{key} cannot be set for a model object, which is measured as it is and in this process. "
                "Make that change yourself, or give the model by its name."
            )
