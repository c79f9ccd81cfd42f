"""Read the samples that a run takes from a data set."""

import json
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from tokenpace.errors import InputError, one_line
from tokenpace.prompts import sources
from tokenpace.prompts.columns import USE_TRACE, RowError, is_number_or_time
from tokenpace.prompts.lines import DECOMPRESSION_ERRORS, MAX_ROW_BYTES, TOO_LARGE
from tokenpace.prompts.rows import RowReader, Sample
from tokenpace.records import Conversation, Notice, first_few

MAX_TOTAL_BYTES = 256_000_000
_NAMED_COLUMNS = 30


@dataclass(frozen=True)
class Dataset:
    """The samples of a data set, with warnings about the rows and columns that were left out."""

    samples: list[Sample]
    notices: list[Notice]
    digest: str  # Tells whether two runs had the same prompts, without storing the prompts.


def read_dataset(
    source: str,
    config: str | None = None,
    split: str | None = None,
    column: str | None = None,
    limit: int | None = None,
    chat: bool = False,
    keeps_turns: bool = False,
) -> Dataset:
    """Read the first `limit` prompts of a file, a data set's folder or a data set on the Hub."""
    reader = RowReader(column, keeps_turns)
    samples: list[Sample] = []
    empty: list[str] = []
    blank: list[str] = []  # Blank lines are reported only if a row follows them.
    digest, total = sha256(), 0
    try:
        for place, row in sources.rows(source, config, split, column):
            if row is None:
                blank.append(place)
                continue
            empty += blank
            blank.clear()
            if not (sample := reader.read(place, row)):
                empty.append(place)
                continue
            content = _serialized(sample)
            digest.update(content)
            total += len(content)
            if len(content) > MAX_ROW_BYTES:
                raise RowError(TOO_LARGE)
            if total > MAX_TOTAL_BYTES:
                raise RowError(f"the prompts so far are over {MAX_TOTAL_BYTES // 10**6} MB: take fewer with --samples")
            samples.append(sample)
            if len(samples) == limit:
                break
    except RowError as error:
        raise InputError(f"{source}, {place}: {error}") from None
    except RecursionError:
        raise InputError(f"{source}: a row is nested too deeply") from None
    except UnicodeEncodeError:
        raise InputError(f"{source}, {place}: the text has half of a surrogate pair in it") from None
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror or one_line(error)}") from None
    except DECOMPRESSION_ERRORS as error:
        raise InputError(f"cannot decompress {source}, which is damaged or cut short: {one_line(error)}") from None
    if not samples:
        raise InputError(f"{source} has no prompts in it")
    if column and all(isinstance(sample.prompt, str) and is_number_or_time(sample.prompt) for sample in samples):
        raise InputError(f"{source}: column {column!r} holds numbers or times, as in a trace, not prompts. {USE_TRACE}")
    # Rows whose system prompt happens to be empty must get the chat template like the rest.
    if chat or reader.needs_chat:
        samples = [_as_chat(sample) for sample in samples]
    return Dataset(samples, _notices(empty, list(reader.unused)), digest.hexdigest()[:16])


def _serialized(sample: Sample) -> bytes:
    """Return the bytes that stand for a sample in the digest. Changing them would set new runs apart from old."""
    prompt = sample.prompt
    fields: list[Any] = [prompt if isinstance(prompt, str) else prompt.messages, sample.max_tokens]
    if isinstance(prompt, Conversation) and prompt.tools:
        fields.append(prompt.tools)
    fields += [Conversation.of(turn).messages for turn in sample.later_turns]
    return json.dumps(fields, ensure_ascii=False, default=str).encode()


def _as_chat(sample: Sample) -> Sample:
    return replace(sample, prompt=Conversation.of(sample.prompt))


def _notices(empty: list[str], unused: list[str]) -> list[Notice]:
    notices = []
    if empty:
        notices.append(Notice("rows_skipped.no_prompt", first_few(empty)))
    if unused:
        notices.append(Notice("unused_columns", first_few(unused, _NAMED_COLUMNS)))
    return notices
