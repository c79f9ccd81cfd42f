"""A job's captures, from when each begins until it is parsed."""

from array import array
from collections import deque
from collections.abc import Iterator
from typing import IO

from tokenpace.client.capture import Capture


class CaptureQueue:
    """Holds captures in the order that they began. Finished ones that pile up can be shelved in their spool."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._oldest: Capture | None = None  # A reader may be at work on it.
        self._shelf, self._unshelved = array("Q"), 0  # offsets in the spool, and how many have been taken back
        self._recent: deque[Capture] = deque()

    def __len__(self) -> int:
        return bool(self._oldest) + len(self._shelf) - self._unshelved + len(self._recent)

    @property
    def in_memory(self) -> int:
        return len(self._recent)

    def append(self, capture: Capture) -> None:
        self._recent.append(capture)

    def shelve_one(self) -> None:
        """Move the oldest capture that is in memory to the spool, if it has finished."""
        if self._recent and self._recent[0].is_over:
            self._shelf.append(self._recent.popleft().shelve())

    def oldest(self) -> Capture | None:
        """The capture that began first. It stays in the queue until `remove_oldest`."""
        if not self._oldest and self._unshelved < len(self._shelf):
            self._oldest = Capture.unshelve(self._spool, self._shelf[self._unshelved])
            self._unshelved += 1
        elif not self._oldest and self._recent:
            self._oldest = self._recent.popleft()
        return self._oldest

    def remove_oldest(self) -> None:
        self._oldest = None

    def take_all(self) -> Iterator[Capture]:
        while capture := self.oldest():
            self.remove_oldest()
            yield capture
