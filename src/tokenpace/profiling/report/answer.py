"""Where does the time go, and where did a difference come from? The answer of a profile."""

from collections.abc import Iterator

from tokenpace.profiling.analysis import MOST_MISMATCH
from tokenpace.profiling.report.view import (
    PASS_NAMES,
    PHASE_NAMES,
    UNITS,
    Breakdown,
    Group,
    groups,
    milliseconds,
    share_text,
    with_range,
)
from tokenpace.records.profile import Phase
from tokenpace.report.document import Paragraph, Section
from tokenpace.summary.schema import Figures
from tokenpace.summary.schema.profile import Difference
from tokenpace.summary.sentences import listed

_MOST_NAMED = 4
_LEAST_NAMED_SHARE = 0.02
_IN_A_PASS: dict[Phase, str] = {"decode": "a step", "prefill": "in prefill"}


def answer(figures: Figures) -> Section:
    """For each case, the differences between variants, the clear ones first, and then where the time goes."""
    found, has_variants = groups(figures), len(figures["variants"]) > 1
    section: Section = []
    for case in dict.fromkeys(group.case for group in found):
        own = [group for group in found if group.case == case]
        compared = [(group, one) for group in own for one in group.breakdowns if one.differences]
        compared.sort(key=lambda pair: not _is_clear(pair[1].differences[None]))
        sentences = [_difference(group.phase, one) for group, one in compared]
        sentences += [
            _split(group, one, has_variants) for group in own for one in group.breakdowns if not one.differences
        ]
        headline = f"At {case}: {sentences[0]}" if case else sentences[0]
        section += [Paragraph(headline, "title"), *map(Paragraph, sentences[1:])]
        if not case and (work := " ".join(_work(own[0], has_variants))):
            section.append(Paragraph(work))
    return section


def _split(group: Group, one: Breakdown, has_variants: bool) -> str:
    """Say how a pass divides, as in "Decoding takes 98 ms a step: 52% mlp, 30% attention and 9% head"."""
    parts = sorted(one.parts.values(), key=lambda part: -part["share"])[:_MOST_NAMED]
    shares = listed(f"{part['share']:.0%} {part['part']}" for part in parts if part["share"] >= _LEAST_NAMED_SHARE)
    profiled = one.whole["parts_ms"]
    usual = one.whole["unprofiled_ms"]["value"] or profiled
    caveat = ""
    if abs(profiled / usual - 1) > MOST_MISMATCH:
        caveat = f" The shares are rough, as they are of profiled passes that took {milliseconds(profiled)} ms."
    subject = PHASE_NAMES[group.phase]
    owner = f" with {one.name}" if has_variants else ""
    return f"{subject}{owner} takes {milliseconds(usual)} {UNITS[group.phase]}: {shares}.{caveat}"


def _work(group: Group, has_variants: bool) -> Iterator[str]:
    """What kind of work the baseline's time goes on, and how near its parts come to the bandwidth limit."""
    one = group.breakdowns[0]
    if kinds := one.kinds:
        ranked = sorted(kinds, key=lambda kind: -kinds[kind])
        shares = listed(f"{share_text(kinds[kind] / sum(kinds.values()))} {group.kind_name(kind)}" for kind in ranked)
        yield f"By kind of work, {PASS_NAMES[group.phase]}{f' with {one.name}' * has_variants} is about {shares}."
    uses = [(part, use) for part in group.parts() if (use := one.parts[part]["bandwidth_use"])]
    if uses and group.phase == "decode":
        yield f"Of the device's bandwidth, {listed(f'{part} uses {share_text(use)}' for part, use in uses)}."


def _is_clear(difference: Difference) -> bool:
    return difference["verdict"] in ("faster", "slower")


def _difference(phase: Phase, one: Breakdown) -> str:
    """Say what differs beyond the noise, as in "eager loses 11 ms a step against sdpa, 10 of them in attention"."""
    whole = one.differences[None]
    total, baseline = whole["ms"]["value"] or 0, whole["baseline"]
    parts = {part: of["ms"]["value"] or 0 for part, of in one.differences.items() if part and _is_clear(of)}
    # A part that differs surely but by next to nothing explains nothing.
    least = max(0.1 * abs(total), 0.005 * one.whole["parts_ms"])
    clear = sorted(((ms, part) for part, ms in parts.items() if abs(ms) >= least), key=lambda pair: -abs(pair[0]))
    if not _is_clear(whole):
        activity, unit = PHASE_NAMES[phase].lower(), f" {UNITS[phase]}"
        state = "is the same speed as" if whole["verdict"] == "same" else "cannot be told apart from"
        opening = f"In {activity}, {one.name} {state} {baseline}: {with_range(whole['ms'], unit)}."
        changes = listed(f"{_verb(ms)} {milliseconds(abs(ms))} ms in {part}" for ms, part in clear)
        return f"{opening} But it {changes}." if changes else opening
    opening = f"{one.name} {_verb(total)} {milliseconds(abs(total))} ms {_IN_A_PASS[phase]} against {baseline}"
    if not clear:
        return f"{opening}, but no one part's difference is beyond the noise."
    if len(clear) == 1 and clear[0][0] / total >= 1:
        return f"{opening}, all in {clear[0][1]}, which alone {_verb(total)} {milliseconds(abs(clear[0][0]))}."
    if all(ms * total > 0 for ms, _ in clear) and sum(abs(ms) for ms, _ in clear) <= abs(total):
        places = (f"{milliseconds(abs(ms))}{' of them' * (not n)} in {part}" for n, (ms, part) in enumerate(clear))
        return f"{opening}, {listed(places)}."
    return f"{opening}: it {listed(f'{_verb(ms)} {milliseconds(abs(ms))} ms in {part}' for ms, part in clear)}."


def _verb(extra_ms: float) -> str:
    return "loses" if extra_ms > 0 else "gains"
