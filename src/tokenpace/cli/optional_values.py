"""Lets a flag be given with a value or without, which typer does not."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenpace.cli.help import SectionedCommand
from tokenpace.plan.options import BUILT_IN

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")


def _is_text_file(word: str, args: list[str]) -> bool:
    """Whether a word names the file of --quality, and not the model: a Hub id, a folder or a GGUF file."""
    name = word.lower()
    try:
        is_file = Path(word).exists() and not Path(word).is_dir()  # A pipe counts, so that it is refused.
    except (OSError, ValueError):
        is_file = False
    looks_like_text = name.endswith((*_TEXT_SUFFIXES, *_COMPRESSED_SUFFIXES))
    return word == BUILT_IN or looks_like_text or (is_file and not name.endswith(".gguf")) or _varies_the_model(args)


def _varies_the_model(args: list[str]) -> bool:
    """Whether --vary gives the models. A mistyped file that was taken for the model would then go unnoticed."""
    return any(f"{word}={following}".startswith("--vary=model=") for word, following in pairwise([*args, ""]))


# Each flag's value when it is bare, and whether the word after it is its own.
_OPTIONAL: dict[str, tuple[str, Callable[[str, list[str]], bool]]] = {
    "--server-metrics": ("/metrics", lambda *_: True),
    "--quality": (BUILT_IN, _is_text_file),
}


def _with_value(word: str, following: str, args: list[str]) -> str:
    """Write a bare flag with the value that it stands for, and leave any other word as it is."""
    if word not in _OPTIONAL:
        return word
    when_bare, is_own = _OPTIONAL[word]
    return word if not following.startswith("-") and is_own(following, args) else f"{word}={when_bare}"


class OptionalValuesCommand(SectionedCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [_with_value(word, following, args) for word, following in pairwise([*args, "-"])]
        return super().parse_args(ctx, words)
