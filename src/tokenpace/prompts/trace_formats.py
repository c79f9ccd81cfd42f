"""Recognise a traffic trace, which holds arrival times and token counts but no prompts."""

from collections.abc import Iterable
from typing import NamedTuple

from tokenpace.prompts.columns import FALLBACK_PROMPT_NAMES, PROMPT_NAMES, plain_name

USE_TRACE = "Replay a trace with `tokenpace load URL --trace FILE`"
TIME_COLUMN = "timestamp"
BLOCKS_COLUMN = "hash_ids"


class TraceFormat(NamedTuple):
    """A published format: its columns of lengths, and the unit of its timestamps."""

    name: str
    input_column: str
    output_column: str
    unit_s: float | None  # None where timestamps are dates


MOONCAKE = TraceFormat("Mooncake", "input_length", "output_length", 0.001)
AZURE = TraceFormat("Azure", "ContextTokens", "GeneratedTokens", None)
BURSTGPT = TraceFormat("BurstGPT", "Request tokens", "Response tokens", 1.0)
FORMATS = (BURSTGPT, AZURE, MOONCAKE)


def column_key(name: str) -> str:
    """Spell a column's name so that "ContextTokens" and "context tokens" are the same."""
    return plain_name(name).replace("_", "")


def trace_format(columns: Iterable[str]) -> TraceFormat | None:
    """Return the format whose columns of lengths are among these."""
    keys = set(map(column_key, columns))
    return next((one for one in FORMATS if {column_key(one.input_column), column_key(one.output_column)} <= keys), None)


_TRACE_COLUMNS = {
    *(TIME_COLUMN, BLOCKS_COLUMN, "model", "log_type", "total_tokens", "session_id", "elapsed_time", "numimages"),
    *(plain_name(name) for one in FORMATS for name in (one.input_column, one.output_column)),
}


def refusal_of_trace(columns: Iterable[str], chosen: str | None) -> str | None:
    """Say why a file with these columns is no data set, or return None if it is not a trace.

    A data set may give token counts beside its prompts, so a file with a prompt column is not a trace.
    """
    names = set(map(plain_name, columns))
    prompt_names = {plain_name(chosen)} - _TRACE_COLUMNS if chosen else set()
    if names & prompt_names.union(PROMPT_NAMES, FALLBACK_PROMPT_NAMES) or not (found := trace_format(names)):
        return None
    kind = f"{'an' if found is AZURE else 'a'} {found.name} trace"
    return f"this looks like {kind}, which has token counts but no prompts for --dataset. {USE_TRACE}"
