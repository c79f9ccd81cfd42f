"""Speculative decoding in llama-server: which pairs of models it takes, and its flags."""

import re
from collections.abc import Sequence
from pathlib import Path

from tokenpace.engines import Progress
from tokenpace.engines.llama_cpp import files
from tokenpace.engines.llama_cpp.command import Command
from tokenpace.engines.llama_cpp.model import Model
from tokenpace.engines.server_command import as_words, flags_of, refuse_flags
from tokenpace.engines.speculation import Drafting, draft_settings, tokenizers_differ
from tokenpace.errors import InputError
from tokenpace.records import Settings

_MOST_PADDING = 128  # by which llama.cpp lets the sizes of two vocabularies differ
_MATCHED_TOKENS = 3  # Its default of 12 never drafts fewer than 12 either.
_MODEL_FLAGS = ("-md", "--model-draft", "--spec-draft-model", "-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf")
_MODEL_VARIABLE = re.compile(r"LLAMA_ARG_(SPEC_DRAFT_MODEL|SPEC_DRAFT_HF_REPO|MODEL_DRAFT|HFD_REPO)")
_LENGTH_FLAGS = ("--spec-draft-n-max", "--draft-max")  # in newer and older builds
_LOOKUP_LENGTH_FLAG = "--spec-ngram-simple-size-m"


def draft_files(settings: Settings, model: Model, progress: Progress) -> list[Path]:
    """Return the draft model's files, if it has the model's vocabulary."""
    try:
        found = files.find(draft_settings(settings), progress)
        draft = Model(found)
    except InputError as error:
        raise InputError(f"draft_model: {error}") from None
    (own, digest), (drafts, draft_digest) = model.vocabulary(), draft.vocabulary()
    if digest != draft_digest or abs(own.size - drafts.size) > _MOST_PADDING:
        raise tokenizers_differ(settings)
    return found


def check_local_pair(settings: Settings) -> None:
    """Check a pair that needs no download."""
    if Path(settings["model"]).is_file() and not files.is_on_the_hub(settings["draft_model"]):
        draft_files(settings, Model(files.find(settings, lambda _: None)), lambda _: None)


def flags(asked: Drafting, command: Command, draft: Sequence[Path]) -> tuple[list[str], int | None]:
    """Return the flags that switch speculation on in this build, and the most tokens that it will draft in a step."""
    usage = command.usage()
    if not draft:
        _refuse(command.extra, asked.key, "--spec-type", _LOOKUP_LENGTH_FLAG)
        if _LOOKUP_LENGTH_FLAG not in usage:
            raise InputError(f"prompt_lookup needs a newer llama-server, which has {_LOOKUP_LENGTH_FLAG}")
        matched = min(_MATCHED_TOKENS, asked.tokens or _MATCHED_TOKENS)
        lengths = ["--spec-ngram-simple-size-n", str(matched), _LOOKUP_LENGTH_FLAG, str(asked.tokens)]
        return ["--spec-type", "ngram-simple", *lengths], asked.tokens
    _refuse(command.extra, asked.key, *_MODEL_FLAGS)
    _refuse(command.extra, "draft_tokens", *_LENGTH_FLAGS)
    length_flag = next((flag for flag in _LENGTH_FLAGS if flag in usage), _LENGTH_FLAGS[0])
    default = re.search(rf"{length_flag}\b[^(]*\(default:\s+(\d+)\)", usage)
    tokens = asked.tokens or (int(default[1]) if default else None)
    # A draft of another kind, such as EAGLE's, comes with the user's own --spec-type.
    names_the_type = "draft-simple" in usage and "--spec-type" not in flags_of(command.extra)
    options = {
        "--model-draft": draft[0],
        "--device-draft": ",".join(command.gpus) or "none",
        "--gpu-layers-draft": 999 if command.gpus else None,
        "--threads-draft": command.threads,
        length_flag: tokens,
        "--spec-type": "draft-simple" if names_the_type else None,
    }
    return as_words(options), tokens


def has_own_draft(command: Command) -> bool:
    """Return whether the user's own flags or variables name a draft model, whose size is then unknown."""
    names = [*flags_of(command.extra), *command.inherited_options]
    return any(name in _MODEL_FLAGS or _MODEL_VARIABLE.fullmatch(name) for name in names)


def _refuse(words: Sequence[str], setting: str, *reserved: str) -> None:
    refuse_flags(words, dict.fromkeys(reserved, f"the setting {setting} sets it"))
