"""What a recipe is made from, and Python source with every value quoted."""

from dataclasses import dataclass
from keyword import iskeyword
from typing import Any

from tokenpace.records import Case, Settings

EXAMPLE_PROMPT = "The three primary colours are"
_LONGEST_LINE = 96


@dataclass(frozen=True)
class Source:
    asked: Settings
    in_effect: Settings
    case: Case
    longest_prompt: int

    def family(self, prefix: str) -> dict[str, Any]:
        """The settings under a prefix such as "load.", without it."""
        settings = self.in_effect | self.asked
        return {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}


@dataclass(frozen=True)
class Code:
    """An expression of the recipe's own. It must hold nothing from a results file that was not quoted."""

    text: str

    def __repr__(self) -> str:
        return self.text


def call(start: str, *arguments: Any, options: dict[str, Any]) -> str:
    """Write a call, on one line if it fits. `start` is all that comes before its bracket."""
    named = (f"{key}={value!r}" if _is_a_name(key) else f"**{ {key: value}!r}" for key, value in options.items())
    words = [*map(repr, arguments), *named]
    line = f"{start}({', '.join(words)})"
    return line if len(line) <= _LONGEST_LINE else "\n".join([f"{start}(", *(f"    {word}," for word in words), ")"])


def _is_a_name(key: str) -> bool:
    return key.isascii() and key.isidentifier() and not iskeyword(key)


def dtype_name(value: Any) -> str:
    if value not in ("float32", "float16", "bfloat16"):
        raise ValueError(value)
    return str(value)
