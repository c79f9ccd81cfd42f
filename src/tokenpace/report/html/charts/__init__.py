"""Chooses the charts that a summary has data for.

A chart is a function that returns a `Chart` or `Bars`, named in one of the two lists of `charts`. One that comes back
empty is left out.
"""

from collections.abc import Sequence

from tokenpace.metrics.table import METRICS
from tokenpace.report.html.charts import latency, memory, speed, trials
from tokenpace.report.html.charts.over_time import Longest, over_time
from tokenpace.report.html.charts.points import value
from tokenpace.report.html.shapes import Bars, Chart
from tokenpace.report.tables import is_served, is_steady, is_unfilled
from tokenpace.summary.schema import Figures, Row

_MOST_LEADING_BARS = 8  # With more rows than this, a sweep's lines are the quicker to read.
_LEADING_TIMELINES = 2

AnyChart = Chart | Bars


def charts(figures: Figures, details: trials.Details, longest: Longest) -> tuple[list[AnyChart], list[AnyChart]]:
    """Return the few charts that bear on the answer, and then the rest. A failed row is in none of them."""
    rows = [row for row in figures["rows"] if row["status"] == "ok" and not is_unfilled(row)]
    local = [row for row in rows if not is_served(row)]
    served = [row for row in rows if is_served(row)]
    timelines = over_time(figures, longest)
    if not (metrics := _speed_metrics(figures, rows)):
        return _filled(timelines), []
    main, *others = metrics
    bars, sweeps = speed.bars(figures, rows, main), _filled(speed.sweeps(figures, rows, main))
    speedups, curves = speed.speedups(figures), _filled(latency.curves(figures, served))

    leading: list[AnyChart] = [*curves, *(one for one in speedups if main in one.metrics)]
    rest: list[AnyChart] = []
    (leading if len(rows) <= _MOST_LEADING_BARS or not sweeps else rest).append(bars)
    (rest if curves and bars in leading else leading).extend(sweeps)  # The curves have the same throughputs.
    leading += [memory.against_speed(figures, local, main), *timelines[:_LEADING_TIMELINES], *latency.by_turn(served)]
    rest += timelines[_LEADING_TIMELINES:]

    for metric in others:
        rest += _filled(speed.sweeps(figures, rows, metric)) or [speed.bars(figures, rows, metric)]
    rest += [one for one in speedups if main not in one.metrics]
    rest += memory.sweeps(figures, local) if figures["command"] != "tokenize" else []
    rest += [trials.roofline_chart(details), *latency.percentiles(figures, served), trials.drift_chart(details)]
    return _filled(leading), _filled(rest)


def _filled(found: Sequence[AnyChart]) -> list[AnyChart]:
    return [one for one in found if (one.bars if isinstance(one, Bars) else one.series)]


def _speed_metrics(figures: Figures, rows: Sequence[Row]) -> list[str]:
    """List the speeds that some row has. The first is the one that variants are ranked by, or else steady or decode."""
    shown = [name for name, one in METRICS.items() if one.unit == "tok/s" and figures["command"] in one.column_in]
    if any(warning["code"] == "phases_differ" for warning in figures["warnings"]):
        shown = [name for name in shown if not METRICS[name].phase]  # A phase means something else in each variant.
    ranked = [ranking["metric"] for ranking in figures["rankings"] if not METRICS[ranking["metric"]].lower_is_better]
    steady = ["steady_tps"] if rows and all(map(is_steady, rows)) else []
    ordered = dict.fromkeys(
        [*ranked, *(name for name in [*steady, "decode_tps", "output_tps", *shown] if name in shown)]
    )
    return [name for name in ordered if any(value(row, name) for row in rows)]
