"""Checks that a Hugging Face model can draft for another. Only their configs and vocabularies are read."""

from collections.abc import Callable

from tokenpace.engines import downloads
from tokenpace.engines.model_files import read_json
from tokenpace.engines.notices import Notices
from tokenpace.engines.speculation import draft_settings, tokenizers_differ
from tokenpace.engines.text import Text, tokenizer_source
from tokenpace.engines.tokens import vocabulary_digest
from tokenpace.errors import InputError
from tokenpace.records import Settings


def check_before_starting(settings: Settings, same_size_for: str | None) -> None:
    """Check a pair in the parent, unless the variant reaches the Hub in a way of its own. Its worker checks again."""
    if "draft_model" in settings and not any(key.startswith("env.HF_") for key in settings):
        _check(settings, same_size_for, _digest)


def check_pair(settings: Settings, same_size_for: str | None) -> None:
    """Refuse a draft model whose tokens are not the model's.

    `same_size_for` names a library that also needs the two embeddings to be padded to one size.
    """
    _check(settings, same_size_for, lambda own: _digest(own) or Text(own, Notices(own)).digest)


def _check(settings: Settings, same_size_for: str | None, digest: Callable[[Settings], str | None]) -> None:
    """Compare the two vocabularies. One for which `digest` gives None is taken to match."""
    draft = draft_settings(settings)
    size = _vocabulary_size(settings)
    try:
        draft_size, draft_digest = _vocabulary_size(draft), digest(draft)
    except InputError as error:
        raise InputError(f"draft_model: {error}") from None
    if len({digest(tokenizer_source(settings)), draft_digest} - {None}) > 1:
        raise tokenizers_differ(settings)
    if same_size_for and size and draft_size and size != draft_size:
        raise InputError(
            f"{draft['model']} cannot draft for {settings['model']}: "
            f"its vocab_size is {draft_size:,} against {size:,}, and {same_size_for} needs them equal"
        )


def _vocabulary_size(settings: Settings) -> int | None:
    config = read_json(downloads.model_config(settings))
    size = (config.get("text_config") or {}).get("vocab_size") or config.get("vocab_size")
    return size if isinstance(size, int) else None


def _digest(settings: Settings) -> str | None:
    """Return the digest of the vocabulary in a model's tokenizer.json, if it has one. That needs no slow import."""
    file = downloads.find(settings, "tokenizer.json")
    vocabulary = read_json(file).get("model", {}).get("vocab") if file else None
    if isinstance(vocabulary, list):  # A unigram model lists its pieces with their scores.
        vocabulary = {piece: token for token, (piece, _) in enumerate(vocabulary)}
    return vocabulary_digest(vocabulary) if vocabulary else None
