"""What a report says, and in which order."""

from collections import Counter
from collections.abc import Sequence

from tokenpace.commands import COMMANDS
from tokenpace.report import tables
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.heading import heading, variants_table
from tokenpace.report.numbers import number, percent
from tokenpace.summary.schema import Figures, Finding, Row, ServiceLevel
from tokenpace.summary.sentences import case_text, crossovers, digests, sameness

_MOST_FINDINGS = 3
_OUTPUT_NOUNS = {"token": "tokens", "id": "ids", "word": "opening words"}
_METHODS = {
    "steps": "The variants took turns step by step, so a speedup is sharper than the ratio of two rows.",
    "trials": "A speedup from whole trials is the median of paired trials' ratios, not the ratio of two rows.",
    "files": "Separate runs have no paired trials, so their intervals allow for --drift.",
}
_MEMORY_KINDS = {
    "rss": "the process's resident peak",
    "cuda": "the CUDA allocator's peak",
    "mps": "the MPS allocator's, sampled",
    "mlx": "the MLX allocator's peak",
    "host_rss": "the server's resident peak, without what is on the GPU",
}


def layout(figures: Figures, gate_first: bool = False) -> list[Section]:
    """The report's sections. The gate comes last in a terminal, which is read from its end, and else first."""
    sections = [
        heading(figures),
        gate(figures) if gate_first else [],
        *measurements(figures),
        service_levels(figures),
        row_notes(figures),
        speedups(figures),
        verdicts(figures),
        warnings(figures),
        [] if gate_first else gate(figures),
    ]
    return [section for section in sections if section]


def measurements(figures: Figures) -> list[Section]:
    rows = figures["rows"]
    answered = [row for row in rows if row["counts"]["generated_tokens"]]
    work, limits = tables.work_table(rows), tables.limits_table(rows)
    return [
        [variants_table(figures["variants"])] if len(figures["variants"]) > 1 else [],
        [tables.main_table(figures), _legend(rows)] if rows else [Paragraph("Nothing was measured.")],
        [tables.percentiles_table(answered)] if answered and COMMANDS[figures["command"]].measures_a_server else [],
        [work] if work else [],
        [limits, *_limit_sentences(figures)] if limits else [],
    ]


def service_levels(figures: Figures) -> Section:
    return [Paragraph(_service_level(level, figures), "title") for level in figures["service_levels"]]


def warnings(figures: Figures) -> Section:
    return [Paragraph(f"{warning['code']}: {warning['message']}", "warning") for warning in figures["warnings"]]


def _limit_sentences(figures: Figures) -> Section:
    """One row gets its own sentence. Several get each piece of advice, and each reason for a gap, once."""
    limits = [row["limit"] for row in figures["rows"] if row["trials"]]
    if len(limits) == 1 and limits[0]["advice"]:
        return [Paragraph(f"{limits[0]['text']} {limits[0]['advice']}")]
    advice = [f"Bound by {limit['bound']}: {_lowered(limit['advice'])}" for limit in limits if limit["advice"]]
    gaps = [limit["text"] for limit in limits if not limit["advice"]]
    return [*map(Paragraph, dict.fromkeys(advice)), *(Paragraph(text, "quiet") for text in dict.fromkeys(gaps))]


def _lowered(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _legend(rows: Sequence[Row]) -> Paragraph:
    kinds = [_MEMORY_KINDS.get(kind, kind) for kind in dict.fromkeys(row["memory_kind"] for row in rows) if kind]
    memory = f" Memory is {', or '.join(kinds)}." if kinds and "prefill_tps" in rows[0]["metrics"] else ""
    return Paragraph(f"Medians over trials; ± is a 95% interval.{memory}", "quiet")


def _service_level(level: ServiceLevel, figures: Figures) -> str:
    where = f" ({level['variant']}, {case_text(level['case'])})" if len(figures["service_levels"]) > 1 else ""
    within = f"{percent(level['target'])} of requests within the SLO{where}"
    limits = ", ".join(f"{name} {seconds * 1000:,g} ms" for name, seconds in level["limits"].items())
    if level["highest"] is None:
        return f"No {level['kind']} had {within}. The SLO is {limits}."
    sent = level["requests"] or 0
    is_thin = level["target"] < 1 and sent * (1 - level["target"]) < 1 - 1e-9
    doubt = f" That rests on {sent:,} requests, too few to show {percent(level['target'])}: raise --requests." * is_thin
    return f"The highest {level['kind']} with {within}: {level['highest']:,}. The SLO is {limits}.{doubt}"


def row_notes(figures: Figures) -> Section:
    notes: dict[Paragraph, None] = {}
    sizes = Counter(row["variant"] for row in figures["rows"])
    alike = Counter((row["variant"], row["message"]) for row in figures["rows"] if row["message"])
    for row in figures["rows"]:
        variant = [row["variant"]] if len(figures["variants"]) > 1 else []
        is_general = 1 < alike[row["variant"], row["message"] or ""] == sizes[row["variant"]]
        where = ", ".join([*variant, "every case" if is_general else case_text(row["case"])])
        if row["message"]:
            notes[Paragraph(f"{row['status']} at {where}: {row['message']}", "bad")] = None
        if row["compile_s"]:
            notes[Paragraph(f"Compiling took {number(row['compile_s'])} s, off the clock, at {where}.")] = None
    return list(notes)


def speedups(figures: Figures) -> Section:
    if not (comparisons := figures["comparisons"]):
        return []
    baselines = " or ".join(dict.fromkeys(one["baseline"] for one in comparisons))
    title = Paragraph(f"Against {baselines} (above 1 is faster)", "title")
    notes = [Paragraph(_METHODS[method], "quiet") for method in dict.fromkeys(one["method"] for one in comparisons)]
    return [title, tables.comparisons_table(comparisons), *notes]


def verdicts(figures: Figures) -> Section:
    several = len({str(finding["case"]) for finding in figures["findings"]}) > 1
    noun = _OUTPUT_NOUNS[COMMANDS[figures["command"]].output_unit]
    sentences: Section = [Paragraph(_finding(finding, several, noun)) for finding in figures["findings"]]
    if several and len(sentences) > _MOST_FINDINGS:  # the table has each of them
        sentences = list(map(Paragraph, digests(figures["comparisons"], figures["findings"], noun)))
    return sentences + [Paragraph(text, "title") for text in crossovers(figures["comparisons"])]


def _finding(finding: Finding, with_case: bool, noun: str) -> str:
    text = f"At {case_text(finding['case'])}: {finding['text']}" if with_case else finding["text"]
    return text + sameness([finding], noun)


def gate(figures: Figures) -> Section:
    if not (gate := figures.get("gate")):
        return []
    if not gate["passed"]:
        return [Paragraph(text, "bad") for text in ("The gate tripped.", *gate["reasons"])]
    if not gate["doubts"]:
        return [Paragraph("The gate passed.", "good")]
    doubts = ("The gate passed, but these figures cannot rule out a slowdown past its limit:", *gate["doubts"])
    return [Paragraph(text, "warning") for text in doubts]
