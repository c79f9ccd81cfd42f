"""Lets a flag be given with a value or without, which typer does not."""

from typing import Any

from typer.core import TyperCommand

_WHEN_BARE = {"--server-metrics": "/metrics"}


class LoadCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled = [
            f"{word}={_WHEN_BARE[word]}" if word in _WHEN_BARE and following.startswith("-") else word
            for word, following in zip(args, [*args[1:], "-"], strict=False)
        ]
        return super().parse_args(ctx, spelled)
