"""Lay out the answer of `fit` as paragraphs and tables."""

from typing import Any

from tokenpace.records import fits_context
from tokenpace.report.document import Column, Paragraph, Section, Table
from tokenpace.report.numbers import number, size
from tokenpace.summary.sentences import case_text


def fit_layout(answer: dict[str, Any]) -> list[Section]:
    parts, context, ceiling = answer["memory"] or {}, answer["context_tokens"], answer["decode_ceiling_tps"]
    lines = {"weights": size(answer["weights_bytes"])}
    if parts:
        cache = f"KV cache, at {answer['kv_bytes_per_token']:,} bytes a token"
        if state := answer["state_bytes_per_sequence"]:
            cache += f" and {size(state)} of state a sequence"
        longest = "longest context at this batch"
        if answer["max_context"] == context:
            longest += " (the model's limit)"
        lines |= {
            cache: size(parts["kv_cache_bytes"]),
            "the rest": size(parts["other_bytes"]),
            "expected peak": size(answer["peak_memory_bytes"]),
            "largest batch at these lengths": f"{answer['max_batch_size']:,}",
            longest: f"{answer['max_context']:,}",
            f"decode ceiling on this {answer['device']}, tok/s": number(ceiling),
        }
    heading = f"{case_text(answer['case'])}; {answer['dtype']} on {answer['device']}, with transformers"
    return [
        [Paragraph(answer["model"], "title"), Paragraph(heading, "quiet"), _verdict(answer)],
        [Table([Column("", list(lines), is_text=True), Column("", list(lines.values()))])],
        [Paragraph(note, "warning") for note in answer["notes"]],
    ]


def _verdict(answer: dict[str, Any]) -> Paragraph:
    """Say in one sentence whether the model fits."""
    room, case, context = size(answer["memory_bytes"]), answer["case"], answer["context_tokens"]
    if context and not fits_context(case["prompt_tokens"], case["generation_tokens"], context):
        return Paragraph(f"It does not fit the model's context of {context:,} tokens.", "bad")
    if answer["fits"] is None:
        return Paragraph(f"Its weights fit in {room}.")
    is_close = 0.85 < (answer["peak_memory_bytes"] or 0) / answer["memory_bytes"] < 1.15
    doubt = ", but the estimate is too close to be sure" if is_close else ""
    if answer["fits"]:
        return Paragraph(f"It fits in {room}{doubt}.", "good")
    return Paragraph(f"It does not fit in {room}{doubt}.", "bad")
