"""What a profile's report says."""

import re
from dataclasses import replace

import pytest
from profiles import STEP, profile_run

import tokenpace
from tokenpace.records import Case, ModelShape
from tokenpace.summary.single import summarize

LEAST_NOISE = 1e-8  # Passes that all take exactly as long give no interval, and so no verdict.


def summary(*arguments, **options):
    run = profile_run(*arguments, **options)
    return tokenpace.Summary(summarize(run), runs={"": run})


def prose(found, **options):
    return " ".join(found.render(**options).split())


def test_it_leads_with_the_parts_and_then_the_kinds_of_work():
    text = prose(summary())
    assert "Decoding takes 100 ms a step: 50% mlp, 30% attention, 10% head and 6% norm. Prefill takes 500 ms:" in text
    assert "a step is about 72% matrix products, 14% other operators, 14% outside operators" in text
    assert "Of the device's bandwidth, mlp uses 50%, attention uses 25% and head uses 62%." in text
    assert "Timing the parts changed a step by +0%, and torch.profiler by +28%." in text
    assert "aten::mm" in prose(summary(), details=True) and "aten::mm" not in text


@pytest.mark.parametrize(
    ("changes", "sentence"),
    [
        ({"attention": 0.04, "other": 0.005}, "b loses 11.0 ms a step against a, 10.0 of them in attention."),
        (
            {"attention": 0.0404, "head": 0.0098},
            "b loses 10.2 ms a step against a, all in attention, which alone loses 10.4.",
        ),
        ({"mlp": 0.02, "head": 0.005}, "b gains 35.0 ms a step against a, 30.0 of them in mlp and 5.00 in head."),
        ({"mlp": 0.02, "norm": 0.016}, "against a: it gains 30.0 ms in mlp and loses 10.0 ms in norm."),
        (
            {"norm": 0.0075},
            "b is the same speed as a: +1.50 ms a step (+1.50 to +1.50). But it loses 1.50 ms in norm.",
        ),
        ({}, "In decoding, b is the same speed as a: +0.00 ms a step (+0.00 to +0.00). In prefill"),
    ],
)
def test_a_difference_is_told_only_where_it_is_beyond_the_noise(changes, sentence):
    assert sentence in prose(summary({"a": STEP, "b": STEP | changes}, noise=LEAST_NOISE))


def test_a_difference_within_the_noise_is_not_told():
    text = prose(summary({"a": STEP, "b": STEP | {"norm": 0.009}}, noise=0.05, took_turns=False))
    assert "In decoding, b cannot be told apart from a" in text


def test_prefill_alone_and_a_run_cut_short_before_its_trace():
    run = profile_run(case=Case(64, 1, 1))
    run.operator_times.clear()
    found = tokenpace.Summary(summarize(run), runs={"": run})
    assert "Prefill takes 500 ms: 50% mlp" in prose(found) and "Decoding takes" not in prose(found)
    assert "Prefill by part" in found.render("html") and "by kind of work" not in found.render("html")


def test_markdown_and_csv_have_the_parts():
    found = summary({"a": STEP, "b": STEP | {"mlp": 0.07}}, noise=LEAST_NOISE)
    assert re.search(
        r"\| mlp \| 50.0 \(50%\) \| 70.0 \(58%\) \| \\?\+20.0 \(.*\) \| slower \|", found.render("markdown")
    )
    assert [row["decode_mlp_ms"] for row in found.flat_rows()] == pytest.approx([50, 70])


def test_prefills_share_of_the_bandwidth_comes_with_its_share_of_the_compute():
    run = profile_run()
    shape = ModelShape(6 * 10**8, 0, 0, 10**7, 10**8, 1, 1024, 0, 0, [None] * 10)
    run.loaded["a"] = replace(run.loaded["a"], shape=shape, arithmetic="float32")
    found = tokenpace.Summary(summarize(run), runs={"": run})
    (row,) = found.rows
    assert f"it uses {row['metrics']['compute_use']['value']:.0%} of the device's compute" in prose(found)
    assert row["limit"]["bound"] == "overhead" and row["limit"]["advice"] not in prose(found, details=True)
