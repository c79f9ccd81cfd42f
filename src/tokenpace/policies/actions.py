"""What a policy asks the executor to do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

from tokenpace.metrics.slo import Slo
from tokenpace.records import Case, Run, SlicePlan


@dataclass(frozen=True)
class Round:
    """One life of the workers. They are restarted whenever an action has another round than the last."""

    number: int  # from 0
    total: int = field(compare=False)  # It may change as the run learns what a restart costs.
    label: int  # as its trials are saved
    alone: str | None = None  # the only variant that is loaded


@dataclass(frozen=True)
class TrialAction:
    """One trial of each of these variants, in this order and on the same prompts."""

    variants: list[str]
    case: Case
    round: Round
    index: int  # within the round
    is_paired: bool = True  # False if it finishes an interrupted action. Its trials then get a negative index.
    turns: SlicePlan | None = None  # if given, the trials run interleaved and not one after another
    prefill_only: bool = False  # each request stops at its first token
    must_meet: Slo | None = None  # A load test that has clearly missed these limits ends early.
    brief_warm_up: bool = False  # A few tokens will do.
    clients: int | None = None  # how many processes send a load test's requests, if not as many as the plan says
    afresh: bool = False  # The rows' earlier trials no longer count.
    title: str | None = None  # what the user is told, if not the case's number

    @property
    def prompts_key(self) -> str:
        """What the action's prompts are seeded with."""
        return f"{self.round.label}/{self.index}"


@dataclass(frozen=True)
class Inspection:
    """Work on loaded variants that is off the clock, such as scoring their quality or profiling them.

    It must end in a record for each variant, or else the policy would ask for it again.
    """

    task: str  # "scoring", or a key of a feature's `RunnerHooks.inspectors`
    variants: list[str]
    case: Case
    round: Round


def trial_action(run: Run, variants: Sequence[str], case: Case, round: Round, done: int | None = None) -> TrialAction:
    """The action that gives each of these variants its next trial of the round.

    Each kind of trial balances its own order. `done` counts those of this kind so far, by default the whole ones.
    """
    index = 1 + max((trial.index for trial in run.all_trials(variants, case) if trial.round == round.label), default=-1)
    if done is None:
        done = min(len(run.trials(name, case)) for name in variants)
    return TrialAction(balanced(variants, f"{run.experiment.options['seed']}/{case}", done), case, round, index)


def balanced(names: Sequence[str], seed: str, index: int) -> list[str]:
    """The order of variants in an action: a seeded shuffle, and in the next action its reverse (ABBA).

    Steady drift then favours nobody. The shuffle changes every second action, so that nothing periodic can line up
    with one variant.
    """
    order = Random(f"{seed}/{index // 2}").sample(names, len(names))
    return order[::-1] if index % 2 else order
