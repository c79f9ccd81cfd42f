"""Benchmarks of LLM inference that a sceptic can rely on.

The names in `__all__` are the public interface. Everything else may change between releases.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenpace.errors import InputError

if TYPE_CHECKING:
    from tokenpace.api import Summary, compare, load, profile, read, run, tokenize, tune

__all__ = ["InputError", "Summary", "compare", "load", "profile", "read", "run", "tokenize", "tune"]


def __getattr__(name: str) -> Any:
    # Lazy, because workers import this package in environments that lack its dependencies.
    if name in __all__:
        return getattr(import_module("tokenpace.api"), name)
    raise AttributeError(f"module 'tokenpace' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
