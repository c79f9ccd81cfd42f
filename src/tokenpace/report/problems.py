"""Failures and warnings, with those that are alike told together."""

import re

from tokenpace.errors import TRACEBACK
from tokenpace.report.document import Paragraph, Section
from tokenpace.summary.schema import Figures, Row
from tokenpace.summary.sentences import case_text, cases_text, listed, varying_sizes

_NUMBER = re.compile(r"(?<!HTTP )(?<![\w.,])\d[\d,.]*")  # but not a status code, which is a cause
_FIRST_SENTENCE = re.compile(r"(?<=\.) (?=[A-Z])")
_MOST_ALIKE = 3


def failures(figures: Figures) -> Section:
    """One line for the rows whose messages differ only in their numbers."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in figures["rows"]:
        if row["message"]:
            groups.setdefault((row["status"], _NUMBER.sub("", row["message"])), []).append(row)
    section: Section = []
    for (status, _), rows in groups.items():
        example = ", the first" if len({row["message"] for row in rows}) > 1 else ""
        message, *traceback = (rows[0]["message"] or "").partition(TRACEBACK)
        section.append(Paragraph(f"{status} {_places(rows, figures)}{example}: {message}", "bad"))
        section += [Paragraph("".join(traceback).strip(), "code")] if any(traceback) else []
    return section


def _places(failed: list[Row], figures: Figures) -> str:
    rows = figures["rows"]
    varying = varying_sizes(row["case"] for row in rows)
    variants: dict[str, list[str]] = {}
    for name in dict.fromkeys(row["variant"] for row in failed):
        cases = [row["case"] for row in failed if row["variant"] == name]
        if not varying:
            place = "" if len(figures["variants"]) > 1 else f"at {case_text(cases[0])}"
        elif 1 < len(cases) == sum(row["variant"] == name for row in rows):
            place = "in every case"
        else:
            place = f"at {cases_text(cases, varying)}"
        variants.setdefault(place, []).append(name)
    if len(figures["variants"]) == 1:
        return next(iter(variants))
    return "; ".join(f"for {listed(names)} {place}".strip() for place, names in variants.items())


def warnings(figures: Figures, details: bool = True) -> Section:
    """One paragraph for the warnings that end in the same advice, or that say the same of several variants."""
    groups: dict[tuple[str, str], dict[str, list[str]]] = {}
    names = sorted((variant["name"] for variant in figures["variants"]), key=len, reverse=True)
    for warning in figures["warnings"]:
        owner = next((name for name in names if warning["message"].startswith(f"{name}: ")), "")
        text = warning["message"].removeprefix(f"{owner}: ") if owner else warning["message"]
        fact, *advice = _FIRST_SENTENCE.split(text, maxsplit=1)
        groups.setdefault((warning["code"], "".join(advice)), {}).setdefault(fact, []).append(owner)
    section: Section = []
    for (code, shared), owners_by_fact in groups.items():
        facts = [f"{listed(owners)}: {fact}" if all(owners) else fact for fact, owners in owners_by_fact.items()]
        if shared and not details and len(facts) > _MOST_ALIKE:
            facts[_MOST_ALIKE:] = [f"--details has {len(facts) - _MOST_ALIKE:,} more."]
        section.append(Paragraph(" ".join([f"{code}:", *facts, shared]).strip(), "warning"))
    return section
