"""The samples that a run takes from a data set."""

import json
from dataclasses import dataclass, replace
from hashlib import sha256

from tokenpace.errors import InputError
from tokenpace.prompts import sources
from tokenpace.prompts.lines import MAX_ROW_BYTES, TOO_LARGE
from tokenpace.prompts.rows import RowError, Sample, name_rows, to_sample
from tokenpace.records import Conversation, Notice

MAX_TOTAL_BYTES = 256_000_000


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    notices: list[Notice]  # about what was left out
    digest: str  # tells whether two runs had the same prompts, without keeping them


def read_dataset(
    source: str,
    config: str | None = None,
    split: str | None = None,
    column: str | None = None,
    limit: int | None = None,
    chat: bool = False,
) -> Dataset:
    samples: list[Sample] = []
    empty: list[str] = []
    blank: list[str] = []  # these count only once a row follows them
    digest, total = sha256(), 0
    try:
        for place, row in sources.rows(source, config, split, column):
            if row is None:
                blank.append(place)
                continue
            empty += blank
            blank.clear()
            if not (sample := to_sample(place, row, column)):
                empty.append(place)
                continue
            content = json.dumps(
                [getattr(sample.prompt, "messages", sample.prompt), sample.max_tokens], ensure_ascii=False, default=str
            ).encode()
            digest.update(content)
            total += len(content)
            if len(content) > MAX_ROW_BYTES:
                raise RowError(TOO_LARGE)
            if total > MAX_TOTAL_BYTES:
                raise RowError(f"the prompts so far are over {MAX_TOTAL_BYTES // 10**6} MB: take fewer with --samples")
            samples.append(_as_chat(sample) if chat else sample)
            if len(samples) == limit:
                break
    except RowError as error:
        raise InputError(f"{source}, {place}: {error}") from None
    except UnicodeEncodeError:
        raise InputError(f"{source}, {place}: the text has half of a surrogate pair in it") from None
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None
    if not samples:
        raise InputError(f"{source} has no prompts in it")
    return Dataset(
        samples, [Notice("rows_skipped", name_rows(empty, "with no prompt"))] if empty else [], digest.hexdigest()[:16]
    )


def _as_chat(sample: Sample) -> Sample:
    is_text = isinstance(sample.prompt, str)
    return replace(sample, prompt=Conversation([{"role": "user", "content": sample.prompt}])) if is_text else sample
