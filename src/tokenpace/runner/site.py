"""What a run needs of the place where it measures, which is this machine or a cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from tokenpace import policies
from tokenpace.plan.options import Plan
from tokenpace.records import Case, Run, Variant
from tokenpace.redaction import FREE_FORM_OPTIONS, Redactor
from tokenpace.results.writing import Results
from tokenpace.workloads import Source

Policy = Callable[[Run], policies.TrialAction | policies.Inspection | None]


@dataclass(frozen=True)
class Work:
    """All that measuring needs and the results file does not hold, such as prompts and secrets."""

    plan: Plan
    variants: list[Variant]
    source: Source | None = None
    policy: Policy = policies.next_action

    def redactor(self) -> Redactor:
        """Make a redactor. Each machine needs its own, which also holds the keys in that machine's environment."""
        plan = self.plan
        options = {name: getattr(plan, name, None) for name in FREE_FORM_OPTIONS}
        typed = [plan.set, plan.variant, plan.vary]  # Variants are named by their settings as they were typed.
        return Redactor([*(variant.settings for variant in self.variants), *typed, options], plan.secrets())


class Site(Protocol):
    """Where the models are loaded: this machine, or the devices of a cluster."""

    def spell_out(self, plan: Plan) -> tuple[Plan, list[Variant]]:
        """Work out the variants, which depend on the files and engines that are there."""

    def check(self, plan: Plan, variants: list[Variant], cases: list[Case]) -> None:
        """Raise `InputError` if an engine can tell, without loading anything, that it cannot do its work."""

    def describe(self) -> dict[str, Any]:
        """The facts about its hardware that a results file keeps."""

    def measure(self, work: Work, results: Results) -> None:
        """Add what the run still lacks, and then its `End`."""
