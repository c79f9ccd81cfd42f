"""From a plan to the header of its results file: the experiment, and apart from it the budget."""

from collections import Counter
from dataclasses import fields

from tokenpace import environment
from tokenpace.errors import InputError
from tokenpace.plan.options import Plan, Setting
from tokenpace.prompts.dataset import Dataset
from tokenpace.records import Budget, Case, Experiment, Header, Variant
from tokenpace.redaction import Redactor

# The experiment spells the first out as its variants and cases. The second have no bearing on what is measured.
_SPELLED_OUT = {"set", "vary", "variant", "baseline", "cases"}
_NOT_SAVED = {"label", "output", "resume", "retry_failed", "no_limits", "timeout", "header", "api_key_env"}


def header_of(
    plan: Plan, variants: list[Variant], cases: list[Case], dataset: Dataset | None, redactor: Redactor
) -> Header:
    name, count = Counter(variant.name for variant in variants).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} variants are named {name!r}: tell them apart with --variant 'name=...'")
    if len(variants) == 1 and plan.has_gate():
        raise InputError("a gate needs variants to compare: add --vary, or use `tokenpace compare`")
    shorthands = {name for name, flag in plan.flags().items() if isinstance(flag, Setting)}
    left_out = _SPELLED_OUT | _NOT_SAVED | shorthands | set(plan.dimensions)
    options = plan.model_dump(mode="json", exclude=left_out, warnings=False)
    budget = Budget(**{field.name: options.pop(field.name) for field in fields(Budget)})
    if dataset:
        options |= {"dataset_digest": dataset.digest, "dataset_rows": len(dataset.samples)}
    redacted = [Variant(variant.name, redactor.value(variant.settings)) for variant in variants]
    origin = {"label": plan.label and redactor.text(plan.label), "commit": environment.git_commit()}
    experiment = Experiment(plan.command, redactor.value(options), redacted, cases)
    return Header(experiment, budget, environment.describe() | origin)
