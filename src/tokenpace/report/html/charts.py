"""Chooses the charts that a summary has data for, and works out their points."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import ceil
from typing import Any, Literal

from tokenpace.metrics.table import METRICS
from tokenpace.report.html.details import Details
from tokenpace.report.html.shapes import Bar, Bars, Chart, Point, Series
from tokenpace.report.numbers import number, percent, ratio, size, with_interval
from tokenpace.report.tables import is_unfilled
from tokenpace.stats.intervals import Figure
from tokenpace.summary.schema import Comparison, Figures, Row, ServiceLevel
from tokenpace.summary.sentences import case_text

_MOST_TRIALS_SHOWN = 1000
_MOST_LEADING_BARS = 8  # With more rows than this, a sweep's lines are the quicker to read.
_MEMORY = "peak_memory_bytes"
_INTERVALS = "Medians with 95% intervals."
_AXES = {
    "batch_size": "batch size",
    "prompt_tokens": "prompt tokens",
    "generation_tokens": "generated tokens",
    "concurrency": "concurrency",
    "rate": "requests a second offered",
}
_LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "ITL", "latency_ms": "Request latency"}
_PERCENTILES = ["p50", "p90", "p99"]

AnyChart = Chart | Bars
PointOf = Callable[[Row], Point | None]


def charts(figures: Figures, details: Details) -> tuple[list[AnyChart], list[AnyChart]]:
    """Return the few charts that bear on the answer, and then the rest. A failed row is in none of them."""
    rows = [row for row in figures["rows"] if row["status"] == "ok" and not is_unfilled(row)]
    local = [row for row in rows if "batch_size" in row["case"]]
    served = [row for row in rows if "batch_size" not in row["case"]]
    if not (speeds := _speed_metrics(figures, rows)):
        return [], []
    main, *others = speeds
    maker = _RowCharts(figures)
    bars, sweeps = maker.speed(rows, main), _drawable(list(maker.sweeps(rows, main)))
    bars_lead = len(rows) <= _MOST_LEADING_BARS or not sweeps
    speedups = list(_speedups(figures["comparisons"]))

    leading: list[AnyChart] = [bars] if bars_lead else []
    leading += [*sweeps, *(one for one in speedups if main in one.metrics)]
    leading += [maker.speed_against_memory(local, main), *maker.latency_curves(served)]

    rest: list[AnyChart] = [] if bars_lead else [bars]
    for metric in others:
        rest += _drawable(list(maker.sweeps(rows, metric))) or [maker.speed(rows, metric)]
    rest += [one for one in speedups if main not in one.metrics]
    if figures["command"] != "tokenize":
        rest += maker.memory(local)
    rest += [_roofline(details), *maker.percentiles(served), _drift(details)]
    return _drawable(leading), _drawable(rest)


def _drawable(found: Sequence[AnyChart]) -> list[AnyChart]:
    return [one for one in found if (one.bars if isinstance(one, Bars) else one.series)]


def _speed_metrics(figures: Figures, rows: Sequence[Row]) -> list[str]:
    """List the speeds that some row has. The first is the one that variants are ranked by, or else decode."""
    shown = [name for name, one in METRICS.items() if one.unit == "tok/s" and figures["command"] in one.column_in]
    preferred = [*(ranking["metric"] for ranking in figures.get("rankings", [])), "decode_tps", "output_tps"]
    ordered = dict.fromkeys(name for name in [*preferred, *shown] if name in shown)
    return [name for name in ordered if any(_value(row, name) for row in rows)]


def _value(row: Row, metric: str) -> float | None:
    return row["metrics"][metric]["value"]


def _names(items: Sequence[Row] | Sequence[Comparison], *left_out: str) -> list[str]:
    """Name each item by its variant and sizes, as far as those differ between them."""
    varied = [key for key in _AXES if key not in left_out and len({one["case"].get(key) for one in items}) > 1]
    has_variants = len({one["variant"] for one in items}) > 1
    names = []
    for one in items:
        sizes = case_text({key: value for key, value in one["case"].items() if key in varied})
        names.append(", ".join(filter(None, [one["variant"] if has_variants else "", sizes])))
    return names


def _where(item: Row | Comparison) -> str:
    """Name an item in full."""
    sizes = case_text(item["case"])
    return sizes if item["variant"] == "default" else f"{item['variant']}\n{sizes}"


def _exact(row: Row, metric: str) -> str:
    """Give a row's figure with the ends of its interval, and a digit more than the tables have."""
    label, unit, figure = METRICS[metric].label, METRICS[metric].unit, row["metrics"][metric]
    if unit == "bytes":
        return f"{label}: {size(figure['value'])}"
    value, low, high = figure["value"], figure["low"], figure["high"]
    interval = "no interval" if low is None or high is None else f"95% interval {_digits(low)} to {_digits(high)}"
    return f"{label}: {_digits(value or 0)} {unit} ({interval})"


def _digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _tip(row: Row, *metrics: str) -> str:
    return "\n".join([_where(row), *(_exact(row, metric) for metric in metrics), f"trials: {row['trials']:,}"])


def _point(row: Row, x: float | None, metric: str, *also: str, scale: float = 1) -> Point | None:
    """Place a row's figure at `x`. Its tip gives the metrics in `also` too."""
    figure = row["metrics"][metric]
    value, low, high = (one and one * scale for one in (figure["value"], figure["low"], figure["high"]))
    return Point(x, value, low, high, tip=_tip(row, metric, *also)) if x and value else None


def _memory_unit(rows: Sequence[Row]) -> tuple[str, float]:
    """Choose a unit for these rows' memory, and return it with its factor from bytes."""
    is_large = any((_value(row, _MEMORY) or 0) >= 2**32 for row in rows)
    return ("GiB", 2**-30) if is_large else ("MiB", 2**-20)


def _memory_caveat(rows: Sequence[Row]) -> str:
    kinds = list(dict.fromkeys(row["memory_kind"] for row in rows if row["memory_kind"]))
    return f" These engines count memory differently ({', '.join(kinds)})." if len(kinds) > 1 else ""


class _RowCharts:
    """Makes the charts of a summary's rows. A variant keeps its colour from one chart to the next."""

    def __init__(self, figures: Figures) -> None:
        self._colours = {variant["name"]: place for place, variant in enumerate(figures["variants"])}
        self._slos: dict[str, ServiceLevel] = {level["variant"]: level for level in figures["service_levels"]}

    def speed(self, rows: Sequence[Row], metric: str) -> Bars:
        """Chart each row's speed as a bar. Within a case, the fastest variant comes first."""
        cases = {case: place for place, case in enumerate(dict.fromkeys(str(row["case"]) for row in rows))}
        known = [row for row in rows if _value(row, metric)]
        known.sort(key=lambda row: (cases[str(row["case"])], -(_value(row, metric) or 0)))
        bars = []
        for name, row in zip(_names(known), known, strict=True):
            figure, colour = row["metrics"][metric], self._colours[row["variant"]]
            name = name or _where(row).replace("\n", ", ")
            bars.append(Bar(name, figure, with_interval(figure), _tip(row, metric), colour))
        label, unit = METRICS[metric].label, METRICS[metric].unit
        return Bars(f"{label.capitalize()} speed", _INTERVALS, unit, bars, metrics=(metric,))

    def sweeps(self, rows: Sequence[Row], metric: str) -> Iterator[Chart]:
        """Chart a speed against each size that was swept."""
        label, unit = METRICS[metric].label, METRICS[metric].unit
        for along in METRICS[metric].charted_against:
            series = self._lines(rows, along, lambda row: _point(row, row["case"][along], metric))  # noqa: B023
            title = f"{label.capitalize()} speed against {_AXES[along]}"
            yield Chart(title, _INTERVALS, _AXES[along], unit, _if_swept(series), "sizes", metrics=(metric,))

    def speed_against_memory(self, rows: Sequence[Row], metric: str) -> Chart:
        """Chart what each variant's speed costs in memory, if there are variants to compare."""
        rows = [row for row in rows if _value(row, _MEMORY)]
        unit, scale = _memory_unit(rows)
        cases = _names([row | {"variant": ""} for row in rows])  # type: ignore[arg-type]
        groups: dict[str, list[Point]] = {}
        for row, case in zip(rows, cases, strict=True):
            if point := _point(row, (_value(row, _MEMORY) or 0) * scale, metric, _MEMORY):
                groups.setdefault(row["variant"], []).append(replace(point, label=case))
        series = [Series(name, points, self._colours[name], "dots") for name, points in groups.items()]
        return Chart(
            f"{METRICS[metric].label.capitalize()} speed against memory",
            f"{_INTERVALS} Up and to the left is better.{_memory_caveat(rows)}",
            f"peak memory, {unit}",
            METRICS[metric].unit,
            series if len(series) > 1 else [],
            metrics=(metric, _MEMORY),
        )

    def memory(self, rows: Sequence[Row]) -> Iterator[Chart]:
        """Chart peak memory against the context and against the batch size, where those were swept."""
        unit, scale = _memory_unit(rows)
        caption = f"The peak within a trial.{_memory_caveat(rows)}"

        def by_context(row: Row) -> Point | None:
            return _point(row, row["case"]["prompt_tokens"] + row["case"]["generation_tokens"], _MEMORY, scale=scale)

        def by_batch(row: Row) -> Point | None:
            return _point(row, row["case"]["batch_size"], _MEMORY, scale=scale)

        for name, along, x_label, point in (
            ("context", "prompt_tokens", "prompt and generated tokens", by_context),
            ("batch size", "batch_size", "batch size", by_batch),
        ):
            series = _if_swept(self._lines(rows, along, point))
            yield Chart(f"Memory against {name}", caption, x_label, unit, series, metrics=(_MEMORY,))

    def latency_curves(self, rows: Sequence[Row]) -> Iterator[Chart]:
        """Chart latencies against throughput, with the SLO. Without an SLO, it takes a sweep to be worth a chart."""
        metrics = ["ttft_ms", "tpot_ms", "latency_ms"] if self._thresholds("latency_ms") else ["ttft_ms", "tpot_ms"]
        for along in ("concurrency", "rate"):
            caption = f"{_INTERVALS} Each point is labelled with its {along}."
            if self._slos:
                caption += " The SLO is judged on every request and every limit, so a median under the line can miss it."
            for metric in metrics:
                series = self._lines(rows, along, lambda row: self._latency_point(row, metric, along))  # noqa: B023
                yield Chart(
                    f"{_LATENCIES[metric]} against throughput",
                    caption,
                    "output tok/s",
                    "ms",
                    series if self._slos else _if_swept(series),
                    thresholds=self._thresholds(metric),
                    metrics=(metric, "output_tps"),
                )

    def percentiles(self, rows: Sequence[Row]) -> Iterator[Chart]:
        """Chart the tail of each latency, with a line for each row."""
        for metric in ("ttft_ms", "itl_ms", "latency_ms"):
            series = []
            for colour, (name, row) in enumerate(zip(_names(rows), rows, strict=True)):
                values: Any = row["metrics"][metric]
                points = [
                    Point(x, values[rank], tip=f"{_where(row)}\n{METRICS[metric].label} {rank}: {_digits(values[rank])} ms")
                    for x, rank in enumerate(_PERCENTILES)
                    if values[rank]
                ]
                if points:
                    series.append(Series(name, points, colour))
            yield Chart(
                f"{_LATENCIES[metric]} percentiles",
                "Over all trials. p90 needs 10 samples, and p99 needs 100.",
                "",
                "ms",
                series,
                y_scale="log",
                x_names=_PERCENTILES[: max((len(one.points) for one in series), default=0)],
                thresholds=self._thresholds(metric),
                metrics=(metric,),
            )

    def _latency_point(self, row: Row, metric: str, along: str) -> Point | None:
        if not (point := _point(row, _value(row, "output_tps"), metric, "output_tps")):
            return None
        point = replace(point, label=f"{row['case'][along]:,}")
        if not (slo := self._slos.get(row["variant"])):
            return point
        share = _value(row, "slo_share") or 0
        meets = share >= slo["target"]
        verdict = f"{'meets' if meets else 'misses'} the SLO: {percent(share)} of requests are within it"
        return replace(point, meets_slo=meets, tip=f"{point.tip}\n{verdict}")

    def _thresholds(self, metric: str) -> dict[str, float]:
        """Return the SLO's limit on a latency, in ms. Files that are shown together may each have their own."""
        key = metric.removesuffix("_ms")
        limits = [1000 * slo["limits"][key] for slo in self._slos.values() if key in slo["limits"]]
        return {f"SLO: {limit:,g} ms": limit for limit in limits}

    def _lines(self, rows: Sequence[Row], along: str, point: PointOf) -> list[Series]:
        """Make a line of each group of rows that differ only in one size."""
        rows = sorted((row for row in rows if row["case"].get(along)), key=lambda row: row["case"][along])
        has_variants = len(self._colours) > 1
        groups: dict[tuple[str, str], list[Point]] = {}
        for name, row in zip(_names(rows, along), rows, strict=True):
            if found := point(row):
                groups.setdefault((name or (row["variant"] if has_variants else ""), row["variant"]), []).append(found)
        is_one_a_variant = len({variant for _, variant in groups}) == len(groups)
        return [
            Series(name, points, self._colours[variant] if is_one_a_variant else place)
            for place, ((name, variant), points) in enumerate(groups.items())
        ]


def _if_swept(series: list[Series]) -> list[Series]:
    return series if any(len(one.points) > 1 for one in series) else []


def _speedups(comparisons: Sequence[Comparison]) -> Iterator[Bars]:
    """Chart the speedups in each metric, over each baseline."""
    for baseline, metric in dict.fromkeys((one["baseline"], one["metric"]) for one in comparisons):
        found = [one for one in comparisons if (one["baseline"], one["metric"]) == (baseline, metric)]
        label, bars = METRICS[metric].label, []
        for name, one in zip(_names(found), found, strict=True):
            speedup: Figure = one["speedup"]
            tip = f"{_where(one)}\n{label}: {ratio(speedup)} against {baseline}\nverdict: {one['verdict']}"
            text = f"{ratio(speedup)}, {one['verdict']}"
            bars.append(Bar(name or one["variant"], speedup, text, tip, verdict=one["verdict"]))
        subject = found[0]["variant"] if len({one["variant"] for one in found}) == 1 else "Each variant"
        caption = f"{subject} against {baseline}, with 95% intervals. Right of 1x is faster."
        yield Bars(f"Speedup in {label}", caption, f"speedup over {baseline}", bars, True, (metric,))


def _roofline(details: Details) -> Chart:
    """Chart each phase's operations a second against its arithmetic intensity, under the device's limits."""
    phases: list[tuple[str, Literal["dots", "hollow dots"], dict[str, list[tuple[float, float]]]]]
    phases = [("prefill", "dots", details.prefills), ("decode", "hollow dots", details.decodes)]
    series = []
    for colour, name in enumerate(details.drift):
        prefix = f"{name}: " if len(details.drift) > 1 else ""
        for phase, style, points in phases:
            if name in points:
                series.append(Series(prefix + phase, [Point(x, y / 1e9) for x, y in points[name]], colour, style))
    xs = [point.x for one in series for point in one.points] + [top / slope for slope, top in details.roofs]
    for colour, ((slope, top), name) in enumerate(details.roofs.items()):
        corners = [Point(x, min(top, slope * x) / 1e9) for x in (min(xs) / 2, top / slope, max(xs) * 2)]
        series.append(Series(f"limit: {name}", corners, colour, "limit"))
    caption = "A point for each case. Memory sets the sloping limit, and compute the flat one. The gap is overhead."
    return Chart("Roofline", caption, "operations for each byte read", "GFLOP/s", series, "log", "log")


def _drift(details: Details) -> Chart:
    """Chart every trial's speed in the order that they ran, which shows a machine that warmed up or got busy."""
    step = ceil(sum(map(len, details.drift.values())) / _MOST_TRIALS_SHOWN) or 1
    series = []
    for colour, (variant, trials) in enumerate(details.drift.items()):
        name = variant if len(details.drift) > 1 else ""
        points = [
            Point(seconds, speed, tip=f"{name}\n{speed:.1%} of the median, at {number(seconds)} s".strip())
            for seconds, speed in sorted(trials)[::step]
        ]
        if any(speed != 1 for _, speed in trials):
            series.append(Series(name, points, colour, "dots"))
    caption = "Each trial's speed over its row's median. A slope or a step is drift."
    if step > 1:
        caption += f" One trial in {step:,} is shown."
    return Chart("Trials in time order", caption, "seconds into the run", "relative speed", series, y_scale="ratio")
