"""Benchmarks of LLM inference that a sceptic can rely on.

The names in `__all__` are the public interface. Everything else may change between releases.
No module beside this file may share one of them, since importing it would rebind that name.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenpace.errors import InputError

__all__ = [
    "CompareKeywords",
    "Fit",
    "FitKeywords",
    "History",
    "InputError",
    "LoadKeywords",
    "ProfileKeywords",
    "RunKeywords",
    "Summary",
    "TokenizeKeywords",
    "TuneKeywords",
    "compare",
    "fit",
    "history",
    "load",
    "profile",
    "read",
    "run",
    "tokenize",
    "tune",
]

if TYPE_CHECKING:
    from tokenpace.api import Fit, History, Summary, compare, fit, history, load, profile, read, run, tokenize, tune
    from tokenpace.keywords import (
        CompareKeywords,
        FitKeywords,
        LoadKeywords,
        ProfileKeywords,
        RunKeywords,
        TokenizeKeywords,
        TuneKeywords,
    )
else:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        # Lazy, because workers import this package in environments that lack its dependencies.
        if name in __all__:
            return getattr(import_module("tokenpace.api"), name)
        raise AttributeError(f"module 'tokenpace' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
