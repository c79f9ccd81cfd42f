"""Write a multiple-choice question's options as lines such as "A. Paris"."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from tokenpace.prompts.columns import Columns, decode_json, plain_name

_LIST_NAMES = ("choices", "options", "endings", "answer_choices")
# One column for each option: `A` (C-Eval), `choice_A` (LongBench v2), `opa` (MedMCQA) or `option1`.
_OPTION_COLUMN = re.compile(r"(?:choice_?|option_?|op)?([a-j])|(?:choice|option)_?(\d)")


def take_options(columns: Columns) -> str:
    """Use the row's options, and return them a line each. The result is empty if the row has none."""
    for key in columns.find(_LIST_NAMES):
        if text := _option_lines(decode_json(columns.row[key])):
            columns.use(key)
            return text
    keys = {match[1] or match[2]: key for key in columns.row if (match := _OPTION_COLUMN.fullmatch(plain_name(key)))}
    if not (keys.keys() >= {"a", "b"} or keys.keys() >= {"1", "2"}):
        return ""
    options = {label.upper(): columns.row[keys[label]] for label in sorted(keys)}
    if text := _labelled_lines(options):
        for key in keys.values():
            columns.use(key)
    return text


def _option_lines(value: Any) -> str:
    if isinstance(value, str):  # The options are already written out.
        return value.strip()
    if isinstance(value, Mapping):
        labels, texts = value.get("label"), value.get("text")
        if isinstance(labels, list) and isinstance(texts, list):  # ARC
            return _paired_lines(labels, texts)
        # MedQA maps letters to options. Longer keys are something else, such as a request's sampling options.
        return _labelled_lines(value) if all(len(label) == 1 for label in value) else ""
    if not isinstance(value, list):
        return ""
    if all(isinstance(option, Mapping) and option.keys() >= {"label", "text"} for option in value):
        return _paired_lines([option["label"] for option in value], [option["text"] for option in value])
    if len(value) > len(ascii_uppercase):
        return _paired_lines(list(range(1, len(value) + 1)), value)
    letters = list(ascii_uppercase[: len(value)])
    if all(map(_starts_with_label, value, letters)):  # AQuA
        return "\n".join(value)
    return _paired_lines(letters, value)


def _starts_with_label(option: Any, letter: str) -> bool:
    return isinstance(option, str) and bool(re.match(rf"\(?{letter} ?[.):]", option, re.IGNORECASE))


def _paired_lines(labels: list[Any], texts: list[Any]) -> str:
    options = dict(zip(map(str, labels), texts, strict=False))
    return _labelled_lines(options) if len(options) == len(texts) else ""


def _labelled_lines(options: Mapping[str, Any]) -> str:
    if not all(isinstance(text, str | int | float | None) for text in options.values()):
        return ""
    return "\n".join(f"{label}. {text}" for label, text in options.items() if text not in (None, ""))
