"""Meters: what is read around each trial beside the times of its tokens. They run in the worker."""

from typing import Protocol

from tokenpace.records import Readings


class Meter(Protocol):
    def start(self) -> None:
        """Called just before a job's first request."""

    def stop(self) -> Readings:
        """Return what was read since `start`, for the trial to save. Several meters' readings of one name add up."""
