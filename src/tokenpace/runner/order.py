"""The order in which variants take their turns."""

from collections.abc import Sequence
from random import Random


def balanced(names: Sequence[str], seed: str, turn: int) -> list[str]:
    """A seeded shuffle, then its reverse (ABBA), so that steady drift favours nobody.

    The shuffle changes every second turn, so that nothing periodic can line up with one variant.
    """
    order = Random(f"{seed}/{turn // 2}").sample(names, len(names))
    return order[::-1] if turn % 2 else order
