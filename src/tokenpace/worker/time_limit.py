"""Limits on waiting for workers, for a run that has a budget of wall time."""

from math import inf

from tokenpace.errors import MeasureError
from tokenpace.pauses import monotonic


class OutOfTime(Exception):
    """The time for the work under way is over. No variant is to blame, so it is not a `MeasureError`."""


class TimeLimit:
    """A deadline, and the patience for any one call. A run's workers share one, which by default limits nothing."""

    def __init__(self) -> None:
        self.deadline = inf  # on the clock of `pauses.monotonic`
        self._patience = inf
        self._complaint = ""

    def allow(self, seconds: float, complaint: str) -> None:
        """From now on, fail any call that takes longer than this, with that message."""
        self._patience, self._complaint = seconds, complaint

    def seconds_left(self, began: float) -> float:
        """How much longer to wait for a call that began at that time."""
        return max(0.0, min(self.deadline, began + self._patience) - monotonic())

    def check(self, began: float) -> None:
        """Raise an error if a call that began at that time has passed either limit."""
        if self.seconds_left(began):
            return
        raise OutOfTime if self.deadline <= began + self._patience else MeasureError("timeout", self._complaint)
