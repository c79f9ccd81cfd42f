"""The texts of the warnings about a load test's traffic, and the parts of them that take more than formatting."""

from collections.abc import Callable
from typing import Any

from tokenpace.report.numbers import number
from tokenpace.summary.sentences import counted

TRAFFIC_TEXTS = {
    "queue_growing": (
        "At {case}{and_others}, requests came faster than the server finished them{served_text}. "
        "Latencies there would go on growing in a longer trial, so such a level never meets an SLO."
    ),
    "not_steady": (
        "At {case}{and_others}, the trials were too short to have a steady part. Their throughput includes the ramp-up "
        "and the drain, and so reads low: raise --requests or --duration."
    ),
    "not_steady.trace": (
        "At {case}{and_others}, the replay was too short to have a steady part. Its throughput includes the ramp-up "
        "and the drain, and so reads low: replay more rows."
    ),
    "partial_trial": (
        "At {case}, the figures are of part of a trial: the {requests:,} requests that had finished. "
        "Any that were still under way are left out, and may have been the slower ones."
    ),
    "partial_trial.unused": (
        "At {case}, a trial was cut short. Its {requests:,} finished requests are in the results file, and the figures "
        "are those of the whole trials."
    ),
    "late_starts": (
        "At {case}, the client started requests {mean_ms:,.0f} ms late on average and up to {longest_ms:,.0f} ms, so "
        "fewer were under way than -c says. Raise --clients, and give each a core of its own."
    ),
    "outgrew_context": (
        "Conversations outgrew the server's context ({count:,} of them, the first at turn {turn}). Each ended there, "
        "and counts as a failed request: lower --turns, -p or -g, or raise the server's context."
    ),
    "no_effect.turns": "--turns changed nothing: no row of the data set has a second turn.",
    "rows_skipped.past_context": (
        "Skipped {rows} of {total:,}, with {share:.0%} of the trace's prompt tokens, as too long for the server's "
        "context of {context:,}: {names}. The load is that much lighter than the trace's."
    ),
    "rows_skipped.refused": (
        "The server refused {rows} as too long for its context: {names}. They count as failed requests; "
        "`--set context=N` leaves such rows out."
    ),
    "rows_skipped.failed": "Skipped {rows} that the trace records as failed, with no response: {names}.",
    "rows_skipped.no_input": "Skipped {rows} with an input of 0 tokens: {names}.",
    "rows_skipped.no_output": "Skipped {rows} with an output of 0 tokens: {names}.",
    "longer_prompt.trace": (
        "With the server's template the shortest prompt is {shortest} tokens, which was sent for the rows that have "
        "fewer ({count:,} of them). `--endpoint completions` has no template."
    ),
    "unsorted_trace": "The trace's rows were not in order of time, and were sorted.",
    "coarse_timestamps": (
        "The trace's times look rounded to {step:g} s, as a spreadsheet leaves them. Its requests then come in bunches "
        "that the real traffic may not have had."
    ),
    "no_server_metrics": "The server's metrics could not be read: {cause}. The other figures stand.",
    "no_server_metrics.gaps": "Some readings of the server's metrics are missing: {cause}.",
}


def _others(fields: dict[str, Any]) -> dict[str, str]:
    count = fields["others"]
    return {"and_others": f" and in {counted(count, 'more row')}" if count else ""}


def _growing(fields: dict[str, Any]) -> dict[str, str]:
    return _others(fields) | {"served_text": f" ({number(fields['served'])} a second)" if fields["served"] else ""}


TRAFFIC_PHRASES: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "not_steady": _others,
    "queue_growing": _growing,
}
