"""The engine of `tokenpace load`: a client of an OpenAI-compatible server."""

from typing import Any, Literal

from tokenpace.engines import Engine, Progress
from tokenpace.records import Settings

SETTINGS: dict[str, Any] = {
    "model": str,
    "tokenizer": str,
    "url": str,
    "launch": str,
    "endpoint": Literal["chat", "completions"],
    "context": int,
    "body.*": Any,
}


def load(settings: Settings, progress: Progress) -> Engine:
    from tokenpace.engines.server.engine import ServerEngine

    return ServerEngine(settings, progress)
