"""The tables of a profile."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenpace.profiling.report.view import (
    PASS_NAMES,
    UNITS,
    Breakdown,
    Group,
    groups,
    milliseconds,
    share_text,
    with_range,
)
from tokenpace.records.profile import KINDS, Kind, Part
from tokenpace.report.document import Column, Paragraph, Section, Table, column
from tokenpace.report.numbers import NOTHING, size, with_interval
from tokenpace.stats.intervals import Figure
from tokenpace.summary.schema import Figures, Row
from tokenpace.summary.sentences import listed

_TOTALS = ["all parts", "unprofiled"]


def opening(figures: Figures) -> list[Section]:
    """A table for each phase of each case, with variants side by side, and then how far they can be trusted."""
    if not (found := groups(figures)):
        return []
    has_variants = len(figures["variants"]) > 1
    tables: list[Section] = [
        [_caption(group), _side_by_side(group) if has_variants else _by_kind(group)] for group in found
    ]
    notes = [*_notes(found, has_variants), *([] if has_variants else _compute_note(figures))]
    return [*tables, [Paragraph(text, "quiet") for text in notes if text]]


def details(figures: Figures) -> list[Section]:
    """Each variant's own table where the opening has them side by side, the operators, and what profiling added."""
    found, has_variants = groups(figures), len(figures["variants"]) > 1
    sections: list[Section] = []
    for group in found:
        for one in group.breakdowns:
            alone, owner = replace(group, breakdowns=[one]), f" with {one.name}" if has_variants else ""
            if has_variants:
                sections.append([_caption(alone, owner), _by_kind(alone)])
            if one.whole["operators"]:
                sections.append([_caption(alone, f"{owner}, the longest operators"), _operators(alone)])
    return [*sections, [_added(found)]] if found else []


def flat_columns(figures: Figures, row: Row) -> dict[str, float]:
    """Return a row's milliseconds in each part, as columns such as `decode_mlp_ms`."""
    own = (one for one in figures.get("profile", []) if (one["variant"], one["case"]) == (row["variant"], row["case"]))
    return {f"{one['phase']}_{one['part']}_ms": one["ms"] for one in own}


def _caption(group: Group, more: str = "") -> Paragraph:
    return Paragraph(f"{group.title}{more}: {UNITS[group.phase]}")


def _totals(one: Breakdown) -> list[str]:
    return [milliseconds(one.whole["parts_ms"]), with_interval(one.whole["unprofiled_ms"])]


def _by_kind(group: Group) -> Table:
    """One variant's parts, each divided by kind of work and set against the bandwidth limit."""
    one, names = group.breakdowns[0], group.parts()
    parts, blank = [one.parts[name] for name in names], [""] * len(_TOTALS)

    def of_kind(kind: Kind, total: float) -> Column:
        cells = [milliseconds(ms) if part["kinds"] and (ms := part["kinds"][kind]) else NOTHING for part in parts]
        return Column(group.kind_name(kind).replace(" ", "\n", 1), [*cells, milliseconds(total), ""])

    columns = [
        Column("", [*names, *_TOTALS], is_text=True),
        Column("ms", [*(milliseconds(part["ms"]) for part in parts), *_totals(one)]),
        Column("share", [*(share_text(part["share"]) for part in parts), *blank]),
        *(of_kind(kind, total) for kind, total in (one.kinds or {}).items()),
    ]
    if group.phase == "decode":
        columns.append(Column("reads", [*(size(part["read_bytes"]) for part in parts), *blank], is_spare=True))
    if any(uses := [part["bandwidth_use"] for part in parts]):
        columns.append(Column("of the\nbandwidth", [*(share_text(use) if use else NOTHING for use in uses), *blank]))
    return Table(columns)


def _side_by_side(group: Group) -> Table:
    """The variants' parts and kinds of work, each variant followed by its difference from the baseline."""
    names = group.parts()
    kinds = KINDS if any(one.kinds for one in group.breakdowns) else ()

    def times(one: Breakdown) -> Column:
        parts = [f"{milliseconds(one.parts[name]['ms'])} ({share_text(one.parts[name]['share'])})" for name in names]
        by_kind = [milliseconds(one.kinds[kind]) if one.kinds else NOTHING for kind in kinds]
        return Column(one.name.replace(" ", "\n"), [*parts, *_totals(one), *by_kind])

    def differences(one: Breakdown) -> list[Column]:
        rows: list[Part | None] = [*names, None]
        found, blank = [one.differences[row] for row in rows], [""] * (1 + len(kinds))
        return [
            Column("difference", [*(with_range(each["ms"]) for each in found), *blank]),
            Column("verdict", [*(each["verdict"] for each in found), *blank], is_text=True, is_spare=True),
        ]

    columns = [Column("", [*names, *_TOTALS, *(f"by kind: {group.kind_name(kind)}" for kind in kinds)], is_text=True)]
    for one in group.breakdowns:
        columns += [times(one), *(differences(one) if one.differences else [])]
    return Table(columns)


def _operators(group: Group) -> Table:
    whole = group.breakdowns[0].whole
    operators = whole["operators"]
    return Table(
        [
            column("operator", operators, lambda one: one["operator"][:60], is_text=True),
            column("part", operators, lambda one: one["part"], is_text=True),
            column("kind", operators, lambda one: group.kind_name(one["kind"]), is_text=True),
            column("ms", operators, lambda one: milliseconds(one["ms"])),
            column("share", operators, lambda one: share_text(one["ms"] / whole["parts_ms"])),
        ]
    )


def _added(found: Sequence[Group]) -> Table:
    """What each kind of profiling added to a pass."""
    rows = [(group, one.whole) for group in found for one in group.breakdowns]
    variants = column("variant", rows, lambda row: row[1]["variant"], is_text=True)
    return Table(
        [
            *([variants] if len(set(variants.cells)) > 1 else []),
            column("phase", rows, lambda row: row[0].title, is_text=True),
            column("passes\nprofiled", rows, lambda row: row[1]["passes"]),
            column("timing the\nparts added", rows, lambda row: _growth(row[1]["profiled_ratio"])),
            column("torch.profiler\nadded", rows, lambda row: _percent(row[1]["traced_ratio"])),
        ]
    )


def _percent(ratio: float | None) -> str:
    return NOTHING if ratio is None else f"{round(100 * (ratio - 1)):+d}%"


def _growth(ratio: Figure) -> str:
    low, high = ratio["low"], ratio["high"]
    return _percent(ratio["value"]) + (f" ({_percent(low)} to {_percent(high)})" if low and high else "")


def _notes(found: Sequence[Group], has_variants: bool) -> Iterator[str]:
    first = found[0]
    whole = first.breakdowns[0].whole
    owner = (f" with {whole['variant']}" if has_variants else "") + (f" at {first.case}" if first.case else "")
    traced = f", and torch.profiler by {_percent(whole['traced_ratio'])}" if whole["traced_ratio"] else ""
    yield (
        f"Medians over passes, with 95% intervals. Timing the parts changed {PASS_NAMES[first.phase]}{owner} by "
        f"{_growth(whole['profiled_ratio'])}{traced}. Only the kinds of work come from torch.profiler, and they are "
        "rougher than the parts."
    )
    if any(one.differences for group in found for one in group.breakdowns):
        yield "A difference is the median over pairs of passes, and not the gap between two columns."
    wholes = [one.whole for group in found for one in group.breakdowns]
    if files := list(dict.fromkeys(one["perfetto"] for one in wholes if one["perfetto"])):
        yield f"To open at ui.perfetto.dev: {listed(files)}"


def _compute_note(figures: Figures) -> list[str]:
    """Give prefill's use of the other limit, since a small share of the bandwidth alone would look like headroom."""
    uses = sorted(use for row in figures["rows"] if (use := row["metrics"]["compute_use"]["value"]))
    shares = " to ".join(dict.fromkeys(map(share_text, uses[:1] + uses[-1:])))
    return [f"Bandwidth is not prefill's only limit: it uses {shares} of the device's compute."] if uses else []
