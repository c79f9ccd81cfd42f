"""A model's tokenizer and chat template."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from tokenpace.engines import hub
from tokenpace.engines.notices import Notices
from tokenpace.engines.tokens import id_set, vocabulary_digest
from tokenpace.errors import InputError, one_line
from tokenpace.prompts.synthetic import Alphabet, Vocabulary
from tokenpace.records import Conversation, Prompt, Settings

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")


def load_tokenizer(settings: Settings) -> Any:
    """None for a folder that holds no tokenizer, as synthetic prompts need none."""
    name = settings.get("tokenizer") or settings["model"]
    if Path(name).is_dir() and not any(any(Path(name).glob(pattern)) for pattern in _TOKENIZER_FILES):
        if "tokenizer" in settings:
            raise InputError(f"{name} holds no tokenizer")
        return None
    revision, token = None if "tokenizer" in settings else settings.get("revision"), settings.get("load.token")
    hub.fetch(name, "tokenizer_config.json", revision, token)  # for its errors, which name the cause
    with hub.refusals(f"the tokenizer of {name}"):
        trusted = settings.get("trust_remote_code", False)
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trusted, token=token)


def special_ids(tokenizer: Any) -> set[int]:
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {*tokenizer.all_special_ids, *added}


def render(tokenizer: Any, conversation: Conversation, template_args: dict[str, Any]) -> str:
    if not tokenizer.chat_template:
        raise InputError(
            f"{tokenizer.name_or_path} has no chat template, which conversations and --chat need. "
            "Use plain text without --chat, or name another tokenizer with --tokenizer."
        )
    try:
        options = {"add_generation_prompt": True, "tools": conversation.tools, **template_args, "tokenize": False}
        return str(tokenizer.apply_chat_template(conversation.messages, **options))
    except Exception as error:  # a template can raise anything
        roles = ", ".join(message["role"] for message in conversation.messages)
        raise InputError(f"the chat template refused a conversation ({roles}): {one_line(error)}") from error


class Text:
    """What an engine needs of its tokenizer, which a model for synthetic prompts may lack."""

    def __init__(self, settings: Settings, notices: Notices) -> None:
        self._tokenizer = tokenizer = load_tokenizer(settings)
        self._notices = notices
        self.eos = id_set(getattr(tokenizer, "eos_token_id", None))
        self.digest = None if tokenizer is None else vocabulary_digest(tokenizer.get_vocab())

    def vocabulary(self, rows: int, special: set[int]) -> Alphabet:
        """`rows` is the size of the model's embedding, which is often padded past the vocabulary."""
        self._rows = rows
        if self._tokenizer is None:
            return Vocabulary(rows, frozenset(special))
        return Vocabulary(min(rows, len(self._tokenizer)), frozenset(special | special_ids(self._tokenizer)))

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        tokenizer = self._tokenizer
        if tokenizer is None:
            raise InputError("real prompts need a tokenizer, and the model's folder has none: pass --tokenizer")
        # A template writes its own BOS, so the tokenizer must not add a second.
        encoded = [
            tokenizer.encode(prompt)
            if isinstance(prompt, str)
            else tokenizer.encode(render(tokenizer, prompt, template_args), add_special_tokens=False)
            for prompt in prompts
        ]
        if any(max(ids, default=0) >= self._rows for ids in encoded):
            message = f"the tokenizer gives ids past the model's vocabulary of {self._rows:,}: is it the right one?"
            raise InputError(message)
        self._notices.check_template(getattr(tokenizer, "chat_template", ""), template_args)
        return encoded
