"""Keeps credentials out of everything that is saved or shown."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

HIDDEN = "***"
# HF_TOKEN and load.token are secrets; eos_token_id, max_tokens and TOKENIZERS_PARALLELISM are not.
_SECRET_NAME = re.compile(
    r"((^|[._-])(token|key|apikey|pass|pwd|auth|authorization|cookie|signature|sig)$)"
    r"|secret|password|passwd|credential|^-hft$",  # llama.cpp's short flag for a Hub token
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://([^/\s]+)@")
_BARE_LOGIN = re.compile(r"^([^/\s:@]+:[^/\s]+)@")  # in a URL that was typed without its scheme
_NAMED_VALUE = re.compile(r"""(?=(?:(?<![\w.-])([\w.-]+)=|(?<!\S)(--[\w-]+|-hft)\s+)["']?([^\s&"']+))""")
_SHORTEST = 4  # hiding "1" everywhere would garble every message


def _is_secret(name: str, value: Any) -> bool:
    return type(value) in (str, int) and bool(_SECRET_NAME.search(name))


def find(value: Any, name: str = "") -> Iterator[str]:
    """Secrets in settings: values under a telling name, in a URL, or after a flag such as --api-key."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from find(inner, str(key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from find(inner, name)
    elif _is_secret(name, value):
        yield str(value)
    elif isinstance(value, str):
        yield from _URL_PASSWORD.findall(value) + _BARE_LOGIN.findall(value)
        for key, flag, text in _NAMED_VALUE.findall(value):
            if _SECRET_NAME.search(key or flag):
                yield text


class Redactor:
    """Replaces the secrets of some settings, and the usual API keys, wherever they turn up."""

    def __init__(self, settings: Any, also: Iterable[str] = ()) -> None:
        keys = (os.environ.get(name, "") for name in ("HF_TOKEN", "OPENAI_API_KEY"))
        also = [part for value in also for part in (value, value.rpartition(" ")[2])]  # as in "Bearer KEY"
        found = {secret for secret in (*find(settings), *keys, *also) if len(secret) >= _SHORTEST}
        self._secrets = sorted(found, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            # Whole words only: a placeholder key such as "test" must not mangle "latest".
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", HIDDEN, text)
        return _URL_PASSWORD.sub(f"://{HIDDEN}@", text)

    def value(self, value: Any, name: str = "") -> Any:
        if isinstance(value, Mapping):
            return {key: self.value(inner, str(key)) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(inner, name) for inner in value]
        if _is_secret(name, value):
            return HIDDEN
        return self.text(value) if isinstance(value, str) else value
