"""What a report says, and in which order."""

from collections.abc import Sequence

from tokenpace.commands import COMMANDS
from tokenpace.report import problems, quality, tables
from tokenpace.report.answer import answer, ranked_table
from tokenpace.report.answers.tradeoffs import memory_and_outputs
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.heading import heading, short_heading, variants_table
from tokenpace.report.hooks import report_hooks
from tokenpace.report.numbers import number
from tokenpace.report.short_names import with_short_names
from tokenpace.report.tables import ranked, traffic
from tokenpace.summary.roofline import BOUNDS
from tokenpace.summary.schema import Figures, Row, with_speedups
from tokenpace.summary.sentences import case_text, crossovers, lower_first

_ABOUT_LIMITS = ("disturbed_limits", "no_limits")
_METHODS = {
    "steps": "The variants took turns step by step, so a speedup is sharper than the ratio of two rows.",
    "trials": "A speedup from whole trials is a trimmed mean of paired trials' ratios, not the ratio of two rows.",
    "files": "Separate runs have no paired trials, so their intervals allow for --drift.",
}
_MEMORY_KINDS = {
    "rss": "the process's resident peak",
    "cuda": "the CUDA allocator's peak",
    "mps": "the MPS allocator's, sampled",
    "reserved_rss": "the resident peaks of vLLM's processes, with all of the cache that it set aside",
    "reserved_gpu": "what vLLM holds on the GPU, with all of the cache that it set aside",
    "mlx": "the MLX allocator's peak",
    "host_rss": "the server's resident peak, without what is on the GPU",
}


def layout(figures: Figures, details: bool = False, gate_first: bool = False) -> list[Section]:
    """The answer, the table that it rests on, and what to watch. With `details`, every other table too.

    The gate comes last in a terminal, which is read from its end, and else straight after the answer.
    """
    figures, hooks = with_short_names(figures), report_hooks(figures)
    if body := hooks.body(figures, details):
        more = [*measurements(figures), speedups(figures), quality.details(figures)] if details else []
        sections = [*body, *more, _warnings(figures, about_limits=False, details=details)]
        return [section for section in sections if section]
    sections = [
        heading(figures) if details else short_heading(figures),
        answer(figures),
        gate(figures) if gate_first else [],
        *(hooks.tables(figures) or [_one_table(figures) if figures["rankings"] or not details else []]),
        [] if details else traffic.by_turn(figures, details=False),
        *([*measurements(figures), speedups(figures), quality.details(figures), verdicts(figures)] if details else []),
        row_notes(figures) if details else problems.failures(figures),
        _warnings(figures, about_limits=False, details=details),
        [] if gate_first else gate(figures),
    ]
    return [section for section in sections if section]


def _one_table(figures: Figures) -> Section:
    if not any(row["trials"] or row.get("partial") for row in figures["rows"]):
        return []
    legend = Paragraph(ranked.legend(figures), "quiet") if figures["rankings"] else _legend(figures["rows"])
    return [ranked_table(figures), legend]


def measurements(figures: Figures) -> list[Section]:
    """The tables of each row's own figures, which `--details` adds."""
    rows = figures["rows"]
    answered = [row for row in rows if row["counts"]["generated_tokens"]]
    work, limits = tables.work_table(rows), tables.limits_table(rows)
    return [
        [variants_table(figures["variants"])] if len(figures["variants"]) > 1 else [],
        *report_hooks(figures).details(figures),
        [tables.main_table(figures, details=True), _legend(rows)] if rows else [],
        [tables.percentiles_table(answered)] if answered and COMMANDS[figures["command"]].measures_a_server else [],
        traffic.by_turn(figures),
        traffic.server_table(figures),
        [work] if work else [],
        [*([limits, *_limit_sentences(figures)] if limits else []), *_warnings(figures, about_limits=True)],
        _missing_energy(rows),
    ]


def _missing_energy(rows: Sequence[Row]) -> Section:
    reasons = dict.fromkeys(row["energy"]["reason"] for row in rows if "energy" in row and row["trials"])
    return [Paragraph(f"No energy is given: {reason}.", "quiet") for reason in reasons if reason]


def _warnings(figures: Figures, about_limits: bool, details: bool = True) -> Section:
    """The warnings about the device's limits, or the rest. A comparison keeps the former for its details."""
    codes = _ABOUT_LIMITS if figures["rankings"] else ()
    chosen = [warning for warning in figures["warnings"] if (warning["code"] in codes) == about_limits]
    return problems.warnings({**figures, "warnings": chosen}, details)


def _limit_sentences(figures: Figures) -> Section:
    """Say what limits the rows. One gets its own sentence, and several get each advice or reason for a gap once."""
    limits = [row["limit"] for row in figures["rows"] if row["trials"] and "limit" in row]
    if figures.get("profile"):
        limits = [limit for limit in limits if limit["bound"] != "overhead"]  # Its advice is to make a profile.
    if len(limits) == 1 and limits[0]["advice"]:
        return [Paragraph(f"{limits[0]['text']} {limits[0]['advice']}")]
    advice = [
        f"{BOUNDS[limit['bound']].capitalize()}: {lower_first(limit['advice'])}"
        for limit in limits
        if limit["bound"] and limit["advice"]
    ]
    gaps = [limit["text"] for limit in limits if not limit["advice"]]
    return [*map(Paragraph, dict.fromkeys(advice)), *(Paragraph(text, "quiet") for text in dict.fromkeys(gaps))]


def _legend(rows: Sequence[Row]) -> Paragraph:
    kinds = [_MEMORY_KINDS.get(kind, kind) for kind in dict.fromkeys(row["memory_kind"] for row in rows) if kind]
    memory = f" Memory is {', or '.join(kinds)}." if kinds and "prefill_tps" in rows[0]["metrics"] else ""
    text = f"Medians over trials, with 95% intervals.{memory}"
    if any(tables.is_served(row) and row["trials"] == 1 for row in rows):
        text += " A load test's row of one trial takes its intervals from its requests."
    if any(map(tables.is_steady, rows)):
        text += " Steady figures leave out each trial's ramp-up and drain."
    if any(any(slo["percentiles_ms"].values()) for row in rows if (slo := row.get("slo"))):
        text += " A judged percentile is over the requests that the SLO counts, with failed ones as the slowest."
        if any(row["metrics"]["slo_share"]["value"] is not None for row in rows if row.get("slo")):
            text += " The share within the SLO leaves its percentiles out."
    return Paragraph(text, "quiet")


def row_notes(figures: Figures) -> Section:
    """The failures, and the time that went on compiling."""
    section = problems.failures(figures)
    for row in figures["rows"]:
        if row["compile_s"]:
            variant = f"{row['variant']}, " if len(figures["variants"]) > 1 else ""
            where = variant + case_text(row["case"])
            section.append(Paragraph(f"Compiling took {number(row['compile_s'])} s, off the clock, at {where}."))
    return section


def speedups(figures: Figures) -> Section:
    """Every metric's speedup and verdict, and how they were measured."""
    if not (comparisons := with_speedups(figures)):
        return []
    baselines = " or ".join(dict.fromkeys(one["baseline"] for one in comparisons))
    title = Paragraph(f"Against {baselines} (above 1 is faster)", "title")
    notes = [Paragraph(_METHODS[method], "quiet") for method in dict.fromkeys(one["method"] for one in comparisons)]
    return [title, tables.comparisons_table(comparisons), *notes]


def verdicts(figures: Figures) -> Section:
    """Each variant's memory and outputs against its baseline's, and every crossover in any metric."""
    pairs = dict.fromkeys((one["variant"], one["baseline"]) for one in figures["findings"])
    costs = [f"{pair[0]} {text}." for pair in pairs if (text := memory_and_outputs(figures, *pair))]
    return list(map(Paragraph, costs + crossovers(with_speedups(figures))))


def gate(figures: Figures) -> Section:
    """Whether the gate passed, with its reasons or its doubts."""
    if not (gate := with_short_names(figures).get("gate")):
        return []
    if gate["outcome"] == "undecided":
        opening = "The gate is undecided: these estimates are past the limit, but may be noise. Measure for longer."
        return [Paragraph(text, "bad") for text in (opening, *gate["reasons"])]
    if not gate["passed"]:
        return [Paragraph(text, "bad") for text in ("The gate tripped.", *gate["reasons"])]
    if not gate["doubts"]:
        return [Paragraph("The gate passed.", "good")]
    doubts = ("The gate passed, but these figures cannot rule out that a limit is exceeded:", *gate["doubts"])
    return [Paragraph(text, "warning") for text in doubts]
