"""Makes the header of a plan's results file, which keeps the experiment apart from the budget."""

from collections import Counter
from dataclasses import fields
from typing import Any

from tokenpace import environment
from tokenpace.errors import InputError
from tokenpace.plan.options import Plan, Setting
from tokenpace.prompts.dataset import Dataset
from tokenpace.prompts.traffic_trace import TrafficTrace
from tokenpace.records import Budget, Case, Experiment, Header, Variant
from tokenpace.redaction import Redactor

# The experiment spells the first out as its variants and cases. The second have no bearing on what is measured.
_SPELLED_OUT = {"set", "vary", "variant", "baseline", "cases"}
_NOT_SAVED = {"label", "output", "resume", "retry_failed", "no_limits", "timeout", "header", "api_key_env"}


def header_of(
    plan: Plan,
    variants: list[Variant],
    cases: list[Case],
    source: Dataset | TrafficTrace | None,
    redactor: Redactor,
    machine: dict[str, Any] | None = None,
) -> Header:
    """Make a run's header. `machine` describes the hardware, which by default is this machine's."""
    name, count = Counter(variant.name for variant in variants).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} variants are named {name!r}: tell them apart with --variant 'name=...'")
    if len(variants) == 1 and plan.has_gate():
        raise InputError("a gate needs variants to compare: add --vary, or use `tokenpace compare`")
    shorthands = {name for name, flag in plan.flags().items() if isinstance(flag, Setting)}
    left_out = _SPELLED_OUT | _NOT_SAVED | shorthands | set(plan.dimensions)
    options = plan.model_dump(mode="json", exclude=left_out, warnings=False)
    budget = Budget(**{field.name: options.pop(field.name, None) for field in fields(Budget)})
    if isinstance(source, Dataset):
        options |= {"dataset_digest": source.digest, "dataset_rows": len(source.samples)}
    elif source:
        options |= {"trace_digest": source.digest, "trace_rows": len(source)}
    redacted = [Variant(variant.name, redactor.value(variant.settings)) for variant in variants]
    origin = {"label": plan.label and redactor.text(plan.label), "commit": environment.git_commit()}
    experiment = Experiment(plan.command, redactor.value(options), redacted, cases)
    return Header(experiment, budget, (machine or environment.describe()) | origin)
