"""Whether a Hugging Face model can draft for another. Only their configs and vocabularies are read."""

import json
from pathlib import Path
from typing import Any

from tokenpace.engines import hub
from tokenpace.engines.speculation import draft_settings
from tokenpace.engines.tokens import vocabulary_digest
from tokenpace.errors import InputError, one_line
from tokenpace.records import Settings


def check_before_starting(settings: Settings, same_size_for: str | None) -> None:
    """Check a pair in the parent, unless the variant reaches the Hub in a way of its own. Its worker checks again."""
    if "draft_model" in settings and not any(key.startswith("env.HF_") for key in settings):
        check_pair(settings, same_size_for)


def check_pair(settings: Settings, same_size_for: str | None) -> None:
    """Refuse a draft model whose tokens are not the model's.

    `same_size_for` names a library that also needs the two embeddings to be padded to one size.
    """
    draft = draft_settings(settings)
    size = _vocabulary_size(settings)
    try:
        draft_size, draft_digest = _vocabulary_size(draft), _digest(draft)
    except InputError as error:
        raise InputError(f"draft_model: {error}") from None
    tokenizer = settings | {"model": settings["tokenizer"], "revision": None} if "tokenizer" in settings else settings
    refusal = f"{draft['model']} cannot draft for {settings['model']}"
    if len({_digest(tokenizer), draft_digest} - {None}) > 1:
        raise InputError(f"{refusal}: their tokenizers differ. Choose a smaller model of the same family.")
    if same_size_for and size and draft_size and size != draft_size:
        raise InputError(
            f"{refusal}: its vocab_size is {draft_size:,} against {size:,}, and {same_size_for} needs them equal"
        )


def read_json(file: Path) -> dict[str, Any]:
    """Read one of a model's JSON files."""
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file}: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"cannot read {file}: it is not a JSON object")
    return content


def _vocabulary_size(settings: Settings) -> int | None:
    config = read_json(hub.model_config(settings))
    size = (config.get("text_config") or {}).get("vocab_size") or config.get("vocab_size")
    return size if isinstance(size, int) else None


def _digest(settings: Settings) -> str | None:
    """The digest of a model's vocabulary, or None if it has no tokenizer.json to tell by."""
    file = hub.download(settings, None, "tokenizer.json") / "tokenizer.json"
    vocabulary = read_json(file).get("model", {}).get("vocab") if file.is_file() else None
    if isinstance(vocabulary, list):  # A unigram model lists its pieces with their scores.
        vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
    return vocabulary_digest(vocabulary) if vocabulary else None
