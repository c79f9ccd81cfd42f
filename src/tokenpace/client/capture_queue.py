"""A job's captures, from when each begins until it is parsed."""

from array import array
from collections import deque
from collections.abc import Iterator

from tokenpace.client.capture import Capture
from tokenpace.records.spool import Spool


class CaptureQueue:
    """Holds captures in the order that they began. Finished ones that pile up can be shelved in their spool."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._oldest: Capture | None = None  # A reader may be at work on it.
        self._offsets, self._sizes = array("Q"), array("Q")  # of those that were shelved
        self._unshelved = 0
        self._has_room = True
        self._recent: deque[Capture] = deque()

    def __len__(self) -> int:
        return bool(self._oldest) + len(self._offsets) - self._unshelved + len(self._recent)

    @property
    def in_memory(self) -> int:
        return len(self._recent)

    def append(self, capture: Capture) -> None:
        self._recent.append(capture)

    def shelve_one(self) -> None:
        """Move the oldest capture that is in memory to the spool, if it has finished."""
        if not (self._has_room and self._recent and self._recent[0].is_over):
            return
        if extent := self._recent[0].shelve():
            self._recent.popleft()
            self._offsets.append(extent[0])
            self._sizes.append(extent[1])
        else:
            self._has_room = False

    def oldest(self) -> Capture | None:
        """The capture that began first. It stays in the queue until `remove_oldest`."""
        if not self._oldest and self._unshelved < len(self._offsets):
            self._oldest = Capture.unshelve(self._spool, self._offsets[self._unshelved], self._sizes[self._unshelved])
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
