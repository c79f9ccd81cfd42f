"""How much load does this server hold within the SLO, and what stops it holding more?"""

from collections.abc import Sequence
from typing import Any

from tokenpace.metrics.slo import CLIENT, ERRORS, INCONCLUSIVE, NOT_APPLIED, NOT_STEADY, QUEUE_GROWING, TOO_FEW_USERS
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.numbers import number, percent, time_taken
from tokenpace.report.tables import limit_name
from tokenpace.summary.deviations import deviations_text, lengths_text
from tokenpace.summary.schema import Figures, Row
from tokenpace.summary.schema.traffic import ServiceLevel
from tokenpace.summary.sentences import cases_text, counted, listed, varying_sizes

_NOUNS = {"concurrency": "users", "rate": "rate", "speed": "speed"}
_FULL_CACHE = 0.95
_OFTEN_WAITING = 0.2
_MISSED_SHARING = 0.5


def service_levels(figures: Figures) -> Section:
    """For each variant and size of request, the highest level that met the SLO, and what happened above it."""
    levels = sorted(figures["service_levels"], key=lambda level: -(level["highest"] or 0))
    varying, has_variants = varying_sizes(level["case"] for level in levels), len(figures["variants"]) > 1
    section: Section = [
        Paragraph(_ratio(level, figures, cases_text([level["case"]], varying)), "title")
        for level in levels
        if level["ratio"] or level["reason"]
    ]
    has_ratios, said = bool(section), None
    has_unequal_work = any(level["reason"] for level in levels)
    for level in levels:
        variant = level["variant"] if has_variants else ""
        names = ", ".join(filter(None, [variant, cases_text([level["case"]], varying)]))
        rows = _rows_by_level(level, figures["rows"])
        slo = f"The SLO is {_slo(level)}." if _slo(level) != said else ""
        said = _slo(level)
        notes = [slo, _above(level, rows), _search_end(level), _doubt(level, rows)]
        headline = _headline(level, rows, names or "It", has_unequal_work)
        section += [Paragraph(headline, "plain" if has_ratios else "title"), Paragraph(" ".join(filter(None, notes)))]
    return section


def _rows_by_level(level: ServiceLevel, rows: Sequence[Row]) -> dict[float, Row]:
    kind = level["kind"]
    own = (row for row in rows if row["variant"] == level["variant"] and kind in row["case"])
    return {row["case"][kind]: row for row in own if row["case"] == level["case"] | {kind: row["case"][kind]}}


def _amount(kind: str, level: float, row: Row | None) -> str:
    if kind == "concurrency":
        return counted(level, "user")
    if kind == "speed":
        return f"{level:,.10g}x the trace's speed"
    return f"{counted(level, 'new conversation' if row and row['turns'] else 'request')} a second"


def _headline(level: ServiceLevel, rows: dict[float, Row], subject: str, states_lengths: bool) -> str:
    """Say what a variant holds, and of what work if that was not the plan's or `states_lengths` asks for it."""
    client = "; the client was the limit" if level["limited_by"] == CLIENT else ""
    if not (highest := level["highest"]):
        if level["limited_by"] in NOT_APPLIED:
            return f"{subject} was not shown to meet the SLO, as no level of load was applied in full{client}."
        return f"{subject} met the SLO at no {level['kind']} that was tried."
    is_unfinished = level["search"] and not level["search"]["finished"]
    is_the_limit = level["lowest_failing"] and level["limited_by"] not in INCONCLUSIVE and not is_unfinished
    least, row = "" if is_the_limit else "at least ", rows[highest]
    verb = "holds" if level["confirmed"] else "seems to hold"
    lengths = f" at {lengths_text(row)}" if states_lengths or row["deviations"] else ""
    deviations = f"; {deviations_text(row['deviations'])}" if row["deviations"] else ""
    amount = least + _amount(level["kind"], highest, row)
    return f"{subject} {verb} {amount} within the SLO{lengths}{deviations}{client}."


def _ratio(level: ServiceLevel, figures: Figures, where: str) -> str:
    if level["reason"]:
        place = f" at {where}" if where else ""
        return f"What {level['variant']} holds is not comparable with {level['baseline']}{place}: {level['reason']}."
    ratio = level["ratio"]
    assert ratio and ratio["value"]
    of_baseline = f"the {_NOUNS[level['kind']]} of {level['baseline']}" + (f" at {where}" if where else "")
    low, high = ratio["low"], ratio["high"]
    if low and high:
        span = f" ({low:.2f}-{high:.2f})" if round(low, 2) != round(high, 2) else ""
        return f"{level['variant']} holds {ratio['value']:.2f}x {of_baseline}{span}."
    if low or high:
        return f"{level['variant']} holds at {'least' if low else 'most'} {low or high:.2f}x {of_baseline}."
    return f"Neither {level['variant']} nor {level['baseline']} reached its limit, so they are not told apart."


def _slo(level: ServiceLevel) -> str:
    """Spell out the limits: those on a percentile, and then those on each request."""
    spelled = {name: f"{limit_name(name)} within {seconds * 1000:,g} ms" for name, seconds in level["limits"].items()}
    parts = [text for name, text in spelled.items() if "." in name]
    if on_each := [text for name, text in spelled.items() if "." not in name]:
        parts.append(f"{listed(on_each)} for {100 * level['target']:.10g}% of requests")
    return ", and ".join(parts)


def _above(level: ServiceLevel, rows: dict[float, Row]) -> str:
    """Say how the next level missed the SLO, or that none was tried."""
    if not (missed := level["lowest_failing"]):
        return "" if level["search"] else "That is the highest level tried, so the server may hold more."
    row = rows[missed]
    cause = "" if level["limited_by"] in NOT_APPLIED else _unstreamed(row) or server_cause(row)
    return " ".join(filter(None, [f"At {_amount(level['kind'], missed, row)}, {_miss(row)}.", cause]))


def _unstreamed(row: Row) -> str:
    """Say so where answers missed a limit on TPOT for having none, which tells nothing of the server's speed."""
    if not (count := row["slo"] and row["slo"]["without_tpot"]):
        return ""
    return f"{count:,} missed it only for want of a TPOT, as their tokens were not streamed: see the warnings."


def _miss(row: Row) -> str:
    """Say which limit a row broke, and by how much."""
    slo = row["slo"]
    assert slo and slo["limited_by"]
    name, failed = slo["limited_by"], sum(row["failures"].values())
    if name == ERRORS:
        return f"{failed:,} of {slo['requests']:,} requests failed" if failed else "it could not be measured"
    if name == QUEUE_GROWING:
        return "the queue kept growing"
    if name == NOT_STEADY:
        return "the trial was too short to tell whether the server keeps up"
    if name == CLIENT:
        return "the client fell behind, which says nothing of the server: use --clients on a machine with more cores"
    if name == TOO_FEW_USERS:
        return deviations_text([one for one in row["deviations"] if one["kind"] == "concurrency"])
    metric, _, rank = name.partition(".")
    figure: dict[str, Any] = dict(row["metrics"][f"{metric}_ms"])
    if rank:
        figure[rank] = slo["percentiles_ms"][name]
    else:
        rank = next((one for one in ("p99", "p90", "p50") if figure.get(one)), "")
    notes = [f"{rank} {number(figure[rank])} ms"] if figure.get(rank) else []
    notes += [f"{failed:,} failed"] if failed else []
    share = f"{percent(slo['within'][name])} of {slo['requests']:,} requests were within it"
    growing = ", and the queue kept growing" if row["queue_growing"] else ""
    return f"the limit on {limit_name(name)} broke: {share}" + (f" ({', '.join(notes)})" if notes else "") + growing


def server_cause(row: Row) -> str:
    """What the server's own metrics say of why a row was slow."""
    if not (server := row.get("server")):
        return ""
    cache, causes = server["peak_kv_cache_share"], []
    is_full = (cache or 0) >= _FULL_CACHE
    if is_full:
        causes.append(f"its KV cache filled ({cache:.0%})")
    if server["preemptions"]:
        causes.append(f"it preempted requests {server['preemptions']:,.0f} times")
    if (server["waiting_share"] or 0) >= _OFTEN_WAITING:
        room = f", with the KV cache at most {cache:.0%} full" if cache is not None and not is_full else ""
        running = f" while it ran at most {server['peak_running']:,.0f}" if server["peak_running"] else ""
        causes.append(f"up to {server['peak_waiting']:,.0f} waited in its queue{running}{room}")
    hits, shared = row["metrics"]["cache_hit_share"]["value"], row["shared_share"]
    if causes and hits is not None and shared and hits < _MISSED_SHARING * shared:
        causes.append(f"its prefix cache hit {hits:.0%} of prompt tokens where {shared:.0%} were shared")
    if causes:
        return f"By the server's metrics, {listed(causes)}."
    if server["peak_waiting"] is None:
        return ""
    return "By the server's metrics, requests seldom waited in its queue: the time went on running them."


def _search_end(level: ServiceLevel) -> str:
    if not (search := level["search"]):
        return ""
    if search["stopped_by"] == "max_level":
        return f"The search stopped at its ceiling of {search['max_level']:,.10g}: raise --max-level, and add --resume."
    if search["stopped_by"] == "max_search_time":
        spent = time_taken(search["max_seconds"])
        return f"The search used up its {spent} before it was done: raise --max-search-time, and add --resume."
    if search["stopped_by"] == "outage":
        return (
            "The search stopped, as every request of its last trial failed: check the server, and add --retry-failed."
        )
    if search["stopped_by"] == "lost_client":
        return "The search stopped, as a client died: add --resume."
    if not search["finished"]:
        return "The search was stopped before it was done."
    return f"The search took {counted(search['probes'], 'probe')} and {time_taken(search['seconds'])}."


def _doubt(level: ServiceLevel, rows: dict[float, Row]) -> str:
    """Say how many requests the answer rests on, and whether those are enough."""
    if not level["highest"]:
        return ""
    sent, needed = level["requests"] or 0, level["requests_needed"]
    if level["confirmed"]:
        return f"The answer rests on {sent:,} requests."
    if rows[level["highest"]]["deviations"]:
        return "The SLO is not confirmed, as the work was not what was asked for."
    if sent >= needed:
        return "The answer is not yet shown, as it rests on part of a trial."
    remedy = "" if level["search"] else ": add trials or requests"
    return f"The answer is not yet shown: it rests on {sent:,} requests, and this SLO needs {needed:,}{remedy}."
