"""How another host's clock stands to this one's."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

_READINGS = 24


@dataclass(frozen=True)
class Clock:
    """A host's `perf_counter` is this one's plus `offset`, give or take `error`. By default it is this host's own."""

    offset: float = 0.0
    error: float = 0.0

    def error_until(self, later: "Clock") -> float:
        """The most by which this offset was wrong up to a later measurement, if the clock drifted steadily."""
        return max(self.error, abs(later.offset - self.offset) + later.error)


def measure_clock(read: Callable[[], float]) -> Clock:
    """Measure a clock that `read` gives over a network.

    Each reading was taken between asking and hearing, so it bounds the offset on both sides, however unequal the two
    ways are. The tightest bounds of several are kept.
    """
    lows, highs = [], []
    for _ in range(_READINGS):
        asked, reading, heard = perf_counter(), read(), perf_counter()
        lows.append(reading - heard)
        highs.append(reading - asked)
    return Clock((max(lows) + min(highs)) / 2, abs(min(highs) - max(lows)) / 2)
