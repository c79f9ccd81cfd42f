"""What to measure next. A policy is a pure function from the run so far to its next action, or None at the end.

A policy starts no process and reads no clock. So resuming is asking it again, and a simulation can drive the real one.
"""

from tokenpace.policies import alternating, scoring, search, together
from tokenpace.policies.actions import Inspection, TrialAction
from tokenpace.records import Run

__all__ = ["Inspection", "TrialAction", "next_action", "next_score", "next_trials"]


def next_action(run: Run) -> TrialAction | Inspection | None:
    """Return the run's next action. Quality is scored once all has been timed."""
    return next_trials(run) or next_score(run)


def next_score(run: Run) -> Inspection | None:
    return scoring.next_action(run, run.experiment.names if run.experiment.options.get("quality") else [])


def next_trials(run: Run) -> TrialAction | None:
    """Ask the policy that suits this run what to time next."""
    must_alternate = alternating.is_required(run)
    if run.experiment.is_search:
        return search.next_action(run, one_at_a_time=must_alternate)
    if must_alternate and len(run.experiment.variants) > 1:
        return alternating.next_action(run)
    return together.next_action(run)
