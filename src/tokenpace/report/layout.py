"""What a report says, and in which order."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tokenpace.analysis.sentences import case_text, crossovers, digests, sameness
from tokenpace.analysis.shapes import Figures, Finding, Row, ServiceLevel, VariantInfo
from tokenpace.report import tables
from tokenpace.report.document import Paragraph, Section, Table
from tokenpace.report.numbers import number, percent, size

# Settings at these values are not worth a reader's time.
_USUAL = {"quantization": "none", "kv_cache": "dynamic", "batching": "static", "logits": "last"}
_MOST_FINDINGS = 3
_MEMORY_KINDS = {
    "rss": "the process's resident peak",
    "cuda": "the CUDA allocator's peak",
    "mps": "the MPS allocator's, sampled",
    "mlx": "the MLX allocator's peak",
    "host_rss": "the server's resident peak, without what is on the GPU",
}


def layout(figures: Figures, gate_first: bool = False) -> list[Section]:
    """A terminal is read from its end, and a pull request from its start."""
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
        [_variants(figures["variants"])] if len(figures["variants"]) > 1 else [],
        [tables.main_table(figures), _legend(rows)] if rows else [Paragraph("Nothing was measured.")],
        [tables.percentiles_table(answered)] if answered and figures["command"] == "load" else [],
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


def hardware_text(machine: dict[str, Any]) -> str:
    gpus = [gpu["name"] for gpu in machine["gpus"]]
    cpu = f"{machine['cpu']}, {machine['cores']} core{'s' * (machine['cores'] != 1)}, {size(machine['memory_bytes'])}"
    return "; ".join([*(f"{gpus.count(name)} x {name}" for name in dict.fromkeys(gpus)), cpu])


def _is_usual(key: str, value: Any) -> bool:
    return value is False or _USUAL.get(key) == value


def pairs(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


def _facts(variant: VariantInfo) -> dict[str, Any]:
    return variant["settings"] | {f"{name} version": number for name, number in variant["libraries"].items()}


def _shared(variants: Sequence[VariantInfo]) -> dict[str, Any]:
    loaded = [_facts(one) for one in variants if one["libraries"]] or [_facts(one) for one in variants]
    return {key: value for key, value in loaded[0].items() if all(one.get(key) == value for one in loaded)}


def heading(figures: Figures) -> Section:
    machine, variants = figures["environment"], figures["variants"]
    shared = _shared(variants)
    models = list(dict.fromkeys(str(one["settings"]["model"]) for one in variants if "model" in one["settings"]))
    title = str(
        shared.pop("model", None) or (" and ".join(models) if len(models) == 2 else f"tokenpace {figures['command']}")
    )
    versions = [f"{key.removesuffix(' version')} {shared.pop(key)}" for key in list(shared) if key.endswith(" version")]
    settings = {key: value for key, value in shared.items() if not _is_usual(key, value)}
    lines = [" ".join(pairs(settings)), "; ".join(filter(None, [hardware_text(machine), ", ".join(versions)]))]
    if len(variants) == 1 and variants[0]["weights_bytes"]:
        lines.append(f"{size(variants[0]['weights_bytes'])} of weights, loaded in {number(variants[0]['load_s'])} s")
    section: Section = [Paragraph(title, "title"), *(Paragraph(line, "quiet") for line in lines if line)]
    cases = [row["case"] for row in figures["rows"]] or [{}]
    fixed = {key: value for key, value in cases[0].items() if all(case.get(key) == value for case in cases)}
    if any(fixed.values()):
        section.append(Paragraph(f"Every row: {case_text({'prompt_tokens': None} | fixed)}", "quiet"))
    return section


def _variants(variants: Sequence[VariantInfo]) -> Table:
    shared = _shared(variants)

    def unnamed(variant: VariantInfo) -> str:
        own = {key: value for key, value in _facts(variant).items() if key not in shared}
        # A usual value is news only beside a variant of the same engine that has another.
        peers = [
            one["settings"]
            for one in variants
            if one["settings"].get("engine") == own.get("engine", shared.get("engine"))
        ]
        told = {
            key: value
            for key, value in own.items()
            if f"{key}=" not in variant["name"]
            and (not _is_usual(key, value) or any(one.get(key) != value for one in peers))
        }
        return " ".join(pairs(told)).replace(" version=", "==")

    return tables.variants_table(variants, unnamed)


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
    note = Paragraph(
        "Within a run, a speedup is the median of paired trials' ratios, not the ratio of two rows.", "quiet"
    )
    return [title, tables.comparisons_table(comparisons), note]


def verdicts(figures: Figures) -> Section:
    several = len({str(finding["case"]) for finding in figures["findings"]}) > 1
    noun = {"tokenize": "ids", "load": "opening words"}.get(figures["command"], "tokens")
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
