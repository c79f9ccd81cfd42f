"""What a run needs of the backend that measures it, and the backend that measures on this machine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Protocol

from tokenpace import engines, environment, policies
from tokenpace.commands import COMMANDS, feature_hooks
from tokenpace.hardware import disturbances
from tokenpace.plan import grid
from tokenpace.plan.options import BUILT_IN, Plan, RunPlan
from tokenpace.records import Case, End, Notice, Run, Variant
from tokenpace.records.speculation import speculative_setting
from tokenpace.redaction import FREE_FORM_OPTIONS, Redactor
from tokenpace.results.writing import Results
from tokenpace.runner import scoring
from tokenpace.runner.clients import Clients
from tokenpace.runner.display import Display
from tokenpace.runner.executor import Executor, Inspectors
from tokenpace.runner.limits import find_limits
from tokenpace.runner.pool import WorkerPool
from tokenpace.worker.placement import Placement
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


def follow_policy(executor: Executor, work: Work) -> None:
    """Take the actions of the work's policy until it has no more."""
    executor.check_loaded = scoring.check_loaded
    executor.follow(work.policy)


@dataclass(frozen=True)
class RunnerHooks:
    """The steps of measuring that a feature may do in its own way."""

    # Returns the completed plan and its variants, in place of the grid of --vary and --variant.
    find_variants: Callable[[Any, engines.Progress], tuple[Plan, list[Variant]]] | None = None
    follow: Callable[[Executor, Work], None] = follow_policy  # takes all of the run's actions
    inspectors: Inspectors = field(default_factory=dict)  # for the inspections that its policy asks for


class Backend(Protocol):
    """Where the models are loaded: this machine, or the devices of a cluster."""

    def spell_out(self, plan: Plan) -> tuple[Plan, list[Variant]]:
        """Return the completed plan and its variants, which depend on the files and engines that are there."""

    def check(self, plan: Plan, variants: list[Variant], cases: list[Case]) -> None:
        """Raise `InputError` if an engine can tell, without loading anything, that it cannot do its work."""

    def describe(self) -> dict[str, Any]:
        """Return the facts about its hardware that a results file keeps."""

    def measure(self, work: Work, results: Results) -> None:
        """Add what the run still lacks, and then its `End`."""


class LocalBackend:
    """The `Backend` that measures on this machine. `clients` is the class that starts a load test's clients."""

    def __init__(self, placement: Placement, display: Display, clients: type[Clients] = Clients) -> None:
        self._placement = placement
        self._clients = clients
        self._display = display

    def spell_out(self, plan: Plan) -> tuple[Plan, list[Variant]]:
        launcher = self._placement.launcher
        if find_variants := feature_hooks(plan.command, "runner", RunnerHooks()).find_variants:
            plan, variants = find_variants(plan, self._display.stage)
        else:
            variants = grid.variants(plan, launcher.defaults if launcher else {})
        # After random tokens a model writes nonsense or repeats itself, and drafts are accepted as they never would be.
        speculates = any(speculative_setting(variant.settings) for variant in variants)
        if isinstance(plan, RunPlan) and speculates and not plan.dataset:
            plan = plan.model_copy(update={"corpus": BUILT_IN})
        return plan, variants

    def check(self, plan: Plan, variants: list[Variant], cases: list[Case]) -> None:
        for variant in variants:
            plan.check_variant(variant)
            engines.check(plan.command, variant.settings, cases)

    def describe(self) -> dict[str, Any]:
        return environment.describe()

    def measure(self, work: Work, results: Results) -> None:
        plan, variants, redactor, display = work.plan, work.variants, work.redactor(), self._display
        for notice in self._disturbances(plan, results.run):
            results.add(notice)
        clients = self._clients(plan, variants, lambda line: display.log(redactor.text(line)))
        pool = WorkerPool(plan, variants, self._placement, clients, results, redactor, display)
        workload = import_module(COMMANDS[plan.command].workload).create(plan, results.run, work.source, results.add)
        hooks = feature_hooks(plan.command, "runner", RunnerHooks())
        inspectors: Inspectors = {"scoring": scoring.Scorer().inspect, **hooks.inspectors}
        executor = Executor(plan, pool, workload, results, redactor, display, inspectors)
        try:
            clients.prepare(display)
            if not plan.cold_starts and (len(variants) > 1 or (plan.rounds or 1) > 1):
                pool.preload()
            hooks.follow(executor, work)
        finally:
            pool.close()
        results.add(End(find_limits(results, variants, display) if plan.measures_limits() else None))

    def _disturbances(self, plan: Plan, run: Run) -> list[Notice]:
        """Show what would disturb this run, and return what its file does not yet say."""
        if COMMANDS[plan.command].measures_a_server:  # The server may rightly be what keeps this machine busy.
            return []
        variants = run.experiment.variants
        may_use_gpus = "device" in plan.flags() and any(one.settings.get("device") != "cpu" for one in variants)
        found = disturbances.found(may_use_gpus)
        for notice in found:
            self._display.warn(notice)
        return [notice for notice in found if not run.has_notice(notice.code)]
