"""Deviations from the plan in words: the work that was done, how two rows' work differs, and the warnings."""

from collections.abc import Iterator, Sequence

from tokenpace.metrics.deviations import Kind, Work
from tokenpace.records import Case, Notice
from tokenpace.summary.schema import Row, RowDeviation
from tokenpace.summary.sentences import listed

# What each amount counts, as it reads after a number.
_NOUNS: dict[str, str] = {
    "prompt_tokens": "prompt tokens a request",
    "generated_tokens": "generated tokens a request",
    "cached_tokens": "cached prompt tokens a request",
    "computed_tokens": "uncached prompt tokens a request",
    "concurrency": "users at work",
    "batch_size": "prompts a batch",
    "rows": "rows that fit the context",
}
# What happened, by the amount and by whether there was less of it than planned. Then the warning that it gives.
_CAUSES: dict[tuple[str, bool], tuple[str, str | None]] = {
    ("prompt_tokens", True): (
        "prompts of {planned} tokens were sent, but the server read {actual}",
        "truncated_prompt",
    ),
    ("prompt_tokens", False): (
        "prompts were meant to have {planned} tokens, but the server counted {actual}",
        "prompt_length",
    ),
    ("generated_tokens", True): ("{planned} tokens were asked for, but the server stopped at {actual}", "short_output"),
    ("generated_tokens", False): ("{planned} tokens were asked for, but the server went on to {actual}", "long_output"),
    ("cached_tokens", False): (
        "the server took {actual} tokens of each prompt from its cache, where at most {planned} should be in it",
        "cached_prompt",
    ),
    ("concurrency", True): ("only {actual} of the {planned} users were at work", None),
    ("batch_size", True): ("the batch of {planned} had only {actual} prompts", None),
    ("rows", True): ("only {actual} of the {planned} rows fit the context, and the rest were not sent", None),
}


def amount_text(amount: float) -> str:
    """Write a count, or a mean of counts with as many decimals as matter."""
    return f"{amount:,.0f}" if amount >= 10 else f"{round(amount, 1):g}"


def deviations_text(deviations: Sequence[RowDeviation]) -> str:
    """Say in clauses how a row's work differed from its plan."""
    return "; ".join(map(_clause, deviations))


def _clause(deviation: RowDeviation) -> str:
    text, _ = _CAUSES[deviation["kind"], deviation["actual"] < deviation["planned"]]
    return text.format(planned=amount_text(deviation["planned"]), actual=amount_text(deviation["actual"]))


def lengths_text(row: Row) -> str:
    """Give the mean lengths of a row's requests, as in "512 tokens in and 61 out"."""
    counts, exact = row["counts"], {one["kind"]: one["actual"] for one in row["deviations"]}
    requests = max(1, (counts["requests"] or 0) - (counts["failed"] or 0))
    prompt, answer = (exact.get(kind, (counts[kind] or 0) / requests) for kind in ("prompt_tokens", "generated_tokens"))
    return f"{amount_text(prompt)} tokens in and {amount_text(answer)} out"


def difference_text(kinds: Sequence[Kind], baseline: Work, variant: Work) -> str:
    """Say in which amounts a variant's work differs from its baseline's."""
    if {"prompt_tokens", "cached_tokens"}.intersection(kinds):  # Those explain the difference in what was computed.
        kinds = [kind for kind in kinds if kind != "computed_tokens"]
    amounts = ((variant.amounts[kind].actual, _NOUNS[kind], baseline.amounts[kind].actual) for kind in kinds)
    return "it had " + listed(f"{amount_text(own)} {noun} against {amount_text(other)}" for own, noun, other in amounts)


def deviation_notices(rows: Sequence[Row]) -> Iterator[Notice]:
    """Yield a warning for each way in which a variant deviates, with the first row that does so as its example."""
    seen = set()
    for row in rows:
        for one in row["deviations"]:
            _, code = _CAUSES[one["kind"], one["actual"] < one["planned"]]
            if code and (row["variant"], code) not in seen:
                seen.add((row["variant"], code))
                yield Notice(code, {"case": str(Case(**row["case"])), "deviation": _clause(one)}, row["variant"])
            elif one["kind"] == "batch_size":
                yield Notice("few_requests.batch", {"count": one["actual"], "batch": one["planned"]}, row["variant"])
            elif one["kind"] == "concurrency" and (count := row["counts"]["requests"] or 0) < one["planned"]:
                yield Notice("few_requests.concurrency", {"count": count, "concurrency": one["planned"]})
