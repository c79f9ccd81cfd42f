"""Reads the parts of a model's files that describe it, and reports faults in them. Standard library only."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenpace.errors import InputError, one_line

_MOST_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_GGUF_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def read_json(file: Path) -> dict[str, Any]:
    """Read one of a model's JSON files."""
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {file}: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"cannot read {file}: it is not a JSON object")
    return content


def safetensors_header(file: Path) -> dict[str, Any]:
    """Read the table of tensors that opens a safetensors file."""
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        try:
            return dict(json.loads(opened.read(min(length, _MOST_HEADER_BYTES))))
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"{file} is not a safetensors file, or is damaged") from None


def gguf_parts(path: Path) -> list[Path]:
    """Return all the parts of a split GGUF model in order, given any one, and any other file alone."""
    split = _GGUF_PART.search(path.name)
    if not split:
        return [path]
    return [path.with_name(_GGUF_PART.sub(rf"-{n + 1:05}-of-\1.gguf", path.name)) for n in range(int(split[1]))]


@contextmanager
def refusals(what: str) -> Iterator[None]:
    """Turn the ways in which libraries refuse a model or an option into input errors."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, OSError, KeyError) as error:
        cause = one_line(error)
        if "trust_remote_code=True" in str(error):
            cause = "it comes with its own code. If you trust that, pass --trust-remote-code"
        raise InputError(f"cannot load {what}: {cause}") from error
