"""The tables of a report. Each shows only what varies."""

from collections.abc import Callable, Sequence
from typing import Any

from tokenpace.commands import COMMANDS
from tokenpace.metrics.slo import NOT_APPLIED
from tokenpace.metrics.table import METRICS, Metric
from tokenpace.naming import device_name
from tokenpace.records import Case, CommandName
from tokenpace.report.document import Column, Table, column
from tokenpace.report.numbers import NOTHING, duration, number, percent, size, with_interval
from tokenpace.report.settling import is_too_short, seconds_to_settle
from tokenpace.summary.schema import Comparison, Figures, Row
from tokenpace.summary.schema.tuning import Candidate
from tokenpace.summary.sentences import is_vague, speedup_or_reason

DIMENSIONS = {
    "prompt_tokens": "prompt",
    "generation_tokens": "gen",
    "batch_size": "batch",
    "concurrency": "conc",
    "rate": "rate",
    "speed": "speed",
}
_UNITS_IN_CELLS: dict[str, Callable[[Any], str]] = {"bytes": size, "share": percent}


def is_unfilled(item: Any) -> bool:
    """Whether a data set had too few rows for this row's batch."""
    return bool(0 < (item.get("counts", {}).get("requests") or 0) < item["case"].get("batch_size", 0))


def is_served(row: Row) -> bool:
    """Whether a load test measured this row. One report can hold such rows beside those of a local run."""
    return "batch_size" not in row["case"]


def has_local_rows(figures: Figures) -> bool:
    return not all(map(is_served, figures["rows"]))


def _size(item: Any, key: str) -> str:
    if key == "batch_size" and is_unfilled(item):
        return f"{item['counts']['requests']:,} of {item['case'][key]:,}"
    return NOTHING if item["case"].get(key) is None else Case(**item["case"]).size_text(key)


def key_columns(items: Sequence[Row] | Sequence[Comparison]) -> list[Column]:
    """The variant and the case's sizes, where they differ between lines."""
    columns = [Column(title, [_size(item, key) for item in items]) for key, title in DIMENSIONS.items()]
    columns.append(Column("variant", [item["variant"] for item in items], is_text=True))
    return [one for one in columns if len(set(one.cells)) > 1]


def _plain(metric: str, show: Callable[[Any], str] = number) -> Callable[[Row], str]:
    return lambda row: show(row["metrics"][metric]["value"])


def _by_rank(row: Row) -> str:
    peaks = row["rank_peak_bytes"] or []
    return f"{size(min(peaks))} to {size(max(peaks))}" if len(peaks) > 2 else " + ".join(map(size, peaks)) or NOTHING


def has_interval(metric: Metric, command: CommandName) -> bool:
    """Whether a table shows a metric's interval: where it gets a verdict, or stands in for one that does."""
    return command in METRICS[metric.steady_form_of or metric.name].judged_by


def metric_column(metric: Metric, rows: Sequence[Row], has_intervals: bool) -> Column:
    if metric.unit in _UNITS_IN_CELLS:
        return column(metric.label.replace(" ", "\n"), rows, _plain(metric.name, _UNITS_IN_CELLS[metric.unit]))
    title = metric.label.replace(" ", "\n") + f"\n{metric.unit}"
    if has_intervals:
        return column(title, rows, lambda row: with_interval(row["metrics"][metric.name]))
    return column(title, rows, _plain(metric.name))


def _failed(row: Row) -> str:
    return f"{sum(row['failures'].values()):,}" if row["failures"] else NOTHING


def filled(columns: list[Column]) -> list[Column]:
    """Leave out the columns that hold no figure."""
    return [one for one in columns if set(one.cells) != {NOTHING}]


def is_steady(row: Row) -> bool:
    return "steady_tps" in row["metrics"] and row["metrics"]["steady_tps"]["value"] is not None


def leading_speed(row: Row) -> str:
    """The metric that stands for a server's throughput: the steady one, if the row has it."""
    return "steady_tps" if is_steady(row) else "output_tps"


def main_metrics(figures: Figures, with_whole_trials: bool = True) -> list[Metric]:
    """The metrics of the main table. A steady figure goes before that of whole trials, or else in its place."""
    shown = [metric for metric in METRICS.values() if figures["command"] in metric.column_in]
    if COMMANDS[figures["command"]].measures_a_server and has_local_rows(figures):
        shown.append(METRICS["peak_memory_bytes"])
    names = [metric.name for metric in shown]
    shown.sort(key=lambda metric: (names.index(metric.steady_form_of or metric.name), not metric.steady_form_of))
    # A search's failing probes are often cut short, and their throughput is not the point.
    is_search = any(level["search"] for level in figures["service_levels"])
    measured = [
        row for row in figures["rows"] if row["trials"] and not (is_search and not _verdict(row).startswith("met"))
    ]
    if with_whole_trials or not all(map(is_steady, measured)):
        return shown
    left_out = {"goodput_per_s", *(metric.steady_form_of for metric in shown)}
    return [metric for metric in shown if metric.name not in left_out]


def _verdict(row: Row) -> str:
    """Whether a row met the SLO or, if not, what it broke."""
    if not (slo := row.get("slo")):
        return NOTHING
    if slo["met"]:
        return "met, on other work" if row["deviations"] else "met"
    return f"{'unknown' if slo['limited_by'] in NOT_APPLIED else 'no'}: {slo['limited_by']}"


def _trials(row: Row) -> str:
    return row["status"] if row["status"] != "ok" else "part" if row.get("partial") else str(row["trials"])


def main_table(figures: Figures, details: bool = False) -> Table:
    """Every row's own figures, in the order that they were measured."""
    rows, command = figures["rows"], figures["command"]
    metrics = [metric_column(one, rows, has_interval(one, command)) for one in main_metrics(figures, details)]
    last = column("trials", rows, _trials)
    return Table([*key_columns(rows), *filled([*metrics, column("by\nrank", rows, _by_rank), *caveats(rows)]), last])


def caveats(rows: Sequence[Row]) -> list[Column]:
    """The columns without which rows would look more alike than they are."""
    verdicts = column("SLO", rows, _verdict, is_text=True)
    devices = column("device", rows, device_of, is_text=True)
    differing = [*memory_kinds(rows), *_if_differing(devices)]
    return [column("failed", rows, _failed), *_judged_percentiles(rows), verdicts, *differing]


def memory_kinds(rows: Sequence[Row | Candidate]) -> list[Column]:
    """Say how each peak was counted, where engines differ in that. An allocator's peak leaves the process out."""
    return _if_differing(column("memory\nkind", rows, lambda row: row["memory_kind"] or NOTHING))


def _if_differing(one: Column) -> list[Column]:
    return [one] if len(set(one.cells) - {NOTHING}) > 1 else []


def _judged_percentiles(rows: Sequence[Row]) -> list[Column]:
    """A column for each percentile that the SLO limits, which shows why a level met it or not."""
    found = [slo["percentiles_ms"] if (slo := row.get("slo")) else {} for row in rows]
    return [
        Column(f"judged\n{limit_name(name)}\nms", [number(one.get(name)) for one in found])
        for name in dict.fromkeys(name for one in found for name in one)
    ]


def limit_name(name: str) -> str:
    """A limit's key as people read it, such as "TTFT p90"."""
    metric, _, percentile = name.partition(".")
    return f"{METRICS[f'{metric}_ms'].label} {percentile}".strip()


def device_of(row: Row) -> str:
    """The device of a cluster that a row was measured on."""
    return device_name(row["hardware"]["node"], row["hardware"]["gpu_ids"]) if "hardware" in row else NOTHING


def percentiles_table(rows: Sequence[Row]) -> Table:
    def cell(metric: str, rank: str) -> Callable[[Any], str]:
        return lambda row: number(row["metrics"][metric][rank])

    shown = {name: METRICS[name].label for name in ("ttft_ms", "itl_ms", "latency_ms")}
    ranks = ("p50", "p90", "p99")
    columns = [column(f"{name}\n{rank} ms", rows, cell(key, rank)) for key, name in shown.items() for rank in ranks]
    return Table(key_columns(rows) + filled(columns))


def _has_own_lengths(row: Row) -> bool:
    case = Case(**row["case"])
    return bool(not case.prompt_tokens or case.min_prompt_tokens or case.min_generation_tokens or row.get("turns"))


def work_table(rows: Sequence[Row]) -> Table | None:
    """What prompts of differing lengths came to, which explains their speed."""
    rows = [row for row in rows if _has_own_lengths(row) and row["trials"]]
    if not rows:
        return None

    def spread(key: str) -> Callable[[Row], str]:
        def cell(row: Row) -> str:
            lengths = row["lengths"][key]
            return "/".join(f"{n:.0f}" for n in lengths.values()) if lengths and lengths["max"] else NOTHING

        return cell

    def wasted(row: Row) -> str:
        share = row["metrics"]["wasted_share"]["value"] if "wasted_share" in row["metrics"] else None
        return NOTHING if share is None else f"{share:.0%}"

    def count(key: str) -> Callable[[Row], str]:
        return lambda row: f"{row['counts'][key]:,}" if row["counts"][key] else NOTHING

    columns = [
        column("requests", rows, count("requests")),
        column("tokens\nin", rows, count("prompt_tokens")),
        column("in\nmin/med/max", rows, spread("prompt_tokens")),
        column("tokens\nout", rows, count("generated_tokens")),
        column("out\nmin/med/max", rows, spread("generated_tokens")),
        column("wasted\nslots", rows, wasted),
        column("time\ns", rows, _plain("total_s")),
    ]
    return Table(key_columns(rows) + filled(columns))


def limits_table(rows: Sequence[Row]) -> Table | None:
    """What explains a row's speed and memory."""
    rows = [row for row in rows if "limit" in row and row["trials"]]

    all_decode = all(row["metrics"]["decode_tps"]["value"] for row in rows)

    def share(value: float | None) -> str:
        return NOTHING if value is None else f"{value:.0%}" if value >= 0.095 else f"{value:.1%}"

    columns = [
        column("compute use\nin prefill", rows, _plain("compute_use", share)),
        column("bandwidth use\nin decode", rows, _plain("bandwidth_use", share)),
        column("decode\nceiling", rows, lambda row: number(row["limit"]["decode_ceiling_tps"])),
        column("decode\nbound by" if all_decode else "bound\nby", rows, lambda row: row["limit"]["bound"] or NOTHING),
        column("power\nW", rows, _plain("power_w")),
        column("weights", rows, lambda row: size(row["memory"]["weights_bytes"])),
        column("KV\ncache", rows, lambda row: size(row["memory"]["kv_cache_bytes"])),
        column("other\nmemory", rows, lambda row: size(row["memory"]["other_bytes"])),
    ]
    return Table(key_columns(rows) + filled(columns)) if rows and filled(columns) else None


def comparisons_table(comparisons: Sequence[Comparison]) -> Table:
    # A metric's cases stand together, so that a trend or a crossover can be seen.
    order = list(dict.fromkeys((one["variant"], one["metric"]) for one in comparisons))
    lines = sorted(comparisons, key=lambda one: order.index((one["variant"], one["metric"])))

    def verdict(one: Comparison) -> str:
        if one["verdict"] != "unclear" or is_vague(one["speedup"]):
            return one["verdict"]
        if one["method"] == "files":
            return "unclear: put both in one run"
        if is_too_short(one):
            return "unclear: too few trials"
        seconds = seconds_to_settle([one])
        return f"unclear: about {duration(seconds)} more" if seconds else "unclear: out of reach"

    return Table(
        [
            column("metric", lines, lambda one: METRICS[one["metric"]].label, is_text=True),
            *key_columns(lines),
            column("speedup", lines, speedup_or_reason),
            column("verdict", lines, verdict, is_text=True),
        ]
    )
