"""Recognise a traffic trace, which holds arrival times and token counts but no prompts."""

from collections.abc import Iterable

from tokenpace.prompts.columns import FALLBACK_PROMPT_NAMES, PROMPT_NAMES, plain_name

NO_REPLAY = "Replaying a trace (--trace) is not available in this version"

_SIGNATURES = {
    "a BurstGPT trace": {"request_tokens", "response_tokens"},
    "an Azure LLM inference trace": {"contexttokens", "generatedtokens"},
    "a Mooncake trace": {"input_length", "output_length", "hash_ids"},
    "a trace": {"input_length", "output_length"},
}
_TRACE_COLUMNS = {"timestamp", "model", "log_type", "total_tokens", "session_id", "elapsed_time", "numimages"}.union(
    *_SIGNATURES.values()
)


def trace_problem(columns: Iterable[str], chosen: str | None) -> str | None:
    """Say why a file with these columns is no data set, or return None if it is not a trace.

    A data set may give token counts beside its prompts, so a file with a prompt column is not a trace.
    """
    names = set(map(plain_name, columns))
    prompt_names = {plain_name(chosen)} - _TRACE_COLUMNS if chosen else set()
    if names & prompt_names.union(PROMPT_NAMES, FALLBACK_PROMPT_NAMES):
        return None
    for kind, signature in _SIGNATURES.items():
        if signature <= names:
            return (
                f"this looks like {kind}, which has token counts but no prompts for --dataset. "
                f"{NO_REPLAY}: set lengths with -p and -g instead"
            )
    return None
