"""Asks a server how many tokens one request may have, with its answer."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import aiohttp

from tokenpace.client.answers import json_field
from tokenpace.client.http import Client

_SECONDS = 15


def context_tokens(client: Client, model: str) -> int | None:
    """Return what vLLM, SGLang or llama-server says of its context, or None from a server that does not say."""
    entries = json_field(_fetch(client, "/models"), "data")
    for entry in entries if isinstance(entries, list) else ():
        is_ours = json_field(entry, "id") == model or len(entries) == 1
        if is_ours and _is_count(found := json_field(entry, "max_model_len")):
            return int(found)
    # llama-server gives the context of one slot, on a page beside /v1.
    beside = replace(client, root=client.root.parent.with_query(client.root.query))
    found = json_field(_fetch(beside, "/props"), "default_generation_settings", "n_ctx")
    return int(found) if _is_count(found) else None


def _fetch(client: Client, path: str) -> Any:
    with suppress(aiohttp.ClientError, TimeoutError):
        return client.get(path, _SECONDS)[1]
    return None


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 40
