"""Charts of where the time goes: a stacked bar for each row, by part of the model and by kind of work."""

from collections.abc import Callable, Sequence

from tokenpace.profiling.report.view import PHASE_NAMES, UNITS, Breakdown, Group, groups, milliseconds, share_text
from tokenpace.records.profile import KINDS, PARTS
from tokenpace.report.html.shapes import Bar, Bars, Segment
from tokenpace.stats.intervals import Figure
from tokenpace.summary.schema import Figures

_BY_PART = "Each part's median over the profiled passes."
_BY_KIND = "The same time, divided as torch.profiler saw it in a few passes."


def charts(figures: Figures) -> list[Bars] | None:
    """Return each phase's charts, or None if nothing was profiled."""
    found, has_variants, drawn = groups(figures), len(figures["variants"]) > 1, []
    for phase, name in PHASE_NAMES.items():
        own, unit = [group for group in found if group.phase == phase], UNITS[phase]
        drawn.append(Bars(f"{name} by part", _BY_PART, unit, _bars(own, has_variants, _parts)))
        drawn.append(Bars(f"{name} by kind of work", _BY_KIND, unit, _bars(own, has_variants, _kinds)))
    return [chart for chart in drawn if chart.bars] or None


def _parts(_: Group, one: Breakdown) -> dict[str, float]:
    return {part: one.parts[part]["ms"] for part in PARTS}


def _kinds(group: Group, one: Breakdown) -> dict[str, float]:
    return {group.kind_name(kind): one.kinds[kind] for kind in KINDS} if one.kinds else {}


def _bars(
    found: Sequence[Group], has_variants: bool, divide: Callable[[Group, Breakdown], dict[str, float]]
) -> list[Bar]:
    bars = []
    for group in found:
        for one in group.breakdowns:
            times, name = divide(group, one), ", ".join(filter(None, [one.name if has_variants else "", group.case]))
            if not (total := sum(times.values())):
                continue
            segments = [
                Segment(what, ms, colour, f"{name}\n{what}: {ms:.4g} ms, {share_text(ms / total)}".strip())
                for colour, (what, ms) in enumerate(times.items())
                if ms
            ]
            figure = Figure(value=total, low=None, high=None)
            bars.append(Bar(name, figure, f"{milliseconds(total)} ms", tip="", segments=segments))
    return bars
