"""Reading a trace, on made-up events. Those of a GPU are shaped as torch's source says they are."""

import pytest

from tokenpace.engines.transformers.profiling.operators import PREFIX, Event, operator_times


def event(name, start, end, correlation=0, is_kernel=False):
    return Event(name, 1000 * start, 1000 * end, correlation, is_kernel)


def label(name, start, end):
    return event(PREFIX + name, start, end)


def microseconds(events, phases=("decode",), on_gpu=False):
    found = operator_times(events, phases, on_gpu)
    return {(one.part, one.kind, one.name): round(one.seconds * 1e6) for one in found}


def test_each_moment_counts_once():
    events = [label("decode", 0, 200), label("mlp", 10, 110), label("norm", 120, 150)]
    events += [event("aten::linear", 20, 90), event("aten::t", 21, 25), event("aten::matmul", 30, 89)]
    events += [event("aten::mm", 35, 85), event("aten::resolve_conj", 36, 37), event("aten::mean", 125, 145)]
    assert microseconds(events[::-1]) == {
        ("mlp", "matmul", "aten::mm"): 50,
        ("mlp", "other", "aten::linear"): 20,
        ("mlp", "outside", ""): 30,
        ("norm", "other", "aten::mean"): 20,
        ("norm", "outside", ""): 10,
    }


@pytest.mark.parametrize(
    ("part", "names", "kind"),
    [
        ("attention", ["aten::scaled_dot_product_attention", "aten::mm"], "attention"),
        ("attention", ["aten::matmul", "aten::bmm"], "attention"),
        ("attention", ["aten::softmax"], "attention"),
        ("attention", ["aten::linear", "aten::bmm"], "matmul"),
        ("attention", ["aten::addmm"], "matmul"),
        ("mlp", ["aten::bmm"], "matmul"),
        ("mlp", ["aten::softmax"], "other"),
        ("mlp", ["aten::_grouped_mm"], "matmul"),
        ("mlp", ["aten::_weight_int4pack_mm_for_cpu"], "matmul"),
        ("mlp", ["bitsandbytes::gemv_4bit"], "matmul"),
        ("mlp", ["aten::cummax"], "other"),
    ],
)
def test_kinds_of_operator(part, names, kind):
    events = [label("decode", 0, 10), label(part, 0, 10), *(event(name, 0, 10) for name in names)]
    assert [key[:2] for key in microseconds(events)] == [(part, kind)]


def test_a_pass_that_never_ended_is_left_out_and_steps_give_their_median():
    events = []
    for number, length in enumerate([90, 10, 70, 12, 5]):
        start = 100 * number
        events += [label("decode" if number else "prefill", start, start + 99), label("mlp", start, start + length)]
    found = operator_times(events, ["prefill", "decode", "decode", "decode"], on_gpu=False)
    assert {one.phase: round(one.seconds * 1e6) for one in found} == {"prefill": 90, "decode": 12}


def test_a_kernel_belongs_to_what_launched_it_however_late_it_runs():
    events = [label("decode", 0, 500), label("attention", 0, 20), label("mlp", 20, 40), label("sampling", 40, 500)]
    # An operator's id is of another series than a launch's, and may be equal to one.
    events += [event("aten::mm", 22, 30, correlation=1), event("aten::copy_", 41, 499, correlation=2)]
    events += [event("cuLaunchKernel", 5, 6, 1), event("cudaLaunchKernel", 25, 26, 2)]
    events += [event("cudaMemcpyAsync", 42, 43, 3), event("cudaStreamSynchronize", 43, 498, 4)]
    events += [event("flash_fwd_kernel", 30, 130, 1, True), event("nvjet_tst_128x8", 120, 400, 2, True)]
    events += [event("Memcpy DtoH (Device -> Pageable)", 480, 482, 3, True), event("unknown", 483, 490, 9, True)]
    assert microseconds(events, on_gpu=True) == {
        ("attention", "attention", "flash_fwd_kernel"): 100,
        ("mlp", "matmul", "aten::mm"): 270,  # less its overlap with the other
        ("sampling", "other", "aten::copy_"): 2,
    }
