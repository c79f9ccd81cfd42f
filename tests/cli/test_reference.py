"""The reference pages are whole: they have every flag, metric, JSON field and warning."""

import re
import runpy

import pytest
from helpers import ROOT, SAVED, warning_kinds

import tokenpace
from tokenpace.metrics.table import METRICS

# The keys of these are the names of settings, libraries, limits, metrics or causes, and not fields.
OPEN_ENDED = {"settings", "libraries", "limits", "within", "percentiles_ms", "failures", "metrics", "kinds"}


def names_in(*pages):
    quoted = re.findall(r"`([^`\n]+)`", "\n".join(page.read_text() for page in pages))
    return set(re.findall(r"\w+", " ".join(quoted)))


def fields_of(value):
    if isinstance(value, list):
        return set().union(*map(fields_of, value))
    if isinstance(value, dict):
        return set(value).union(*(fields_of(inner) for key, inner in value.items() if key not in OPEN_ENDED))
    return set()


def test_the_page_of_flags_is_current():
    written = runpy.run_path(ROOT / "docs/write_flags.py")["page"]()
    assert (ROOT / "docs/flags.md").read_text() == written + "\n", "run `make flags`"


def test_every_metric_is_defined():
    assert set(METRICS) - names_in(ROOT / "docs/metrics.md") == set()


@pytest.mark.parametrize("file", sorted(SAVED.glob("*.jsonl")), ids=lambda file: file.stem)
def test_every_field_of_a_summary_is_described(file):
    assert fields_of(tokenpace.read(file).to_dict()) - names_in(ROOT / "docs/formats.md") == set()


def test_every_warning_is_described():
    assert {kind.partition(".")[0] for kind in warning_kinds()} - names_in(*ROOT.glob("docs/*.md")) == set()
