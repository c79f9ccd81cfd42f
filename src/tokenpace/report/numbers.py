"""Numbers for people: three significant digits, and units."""

from math import ceil, floor, log10

from tokenpace.stats.intervals import Figure, relative_width

NOTHING = "-"


def number(value: float | None) -> str:
    if value is None:
        return NOTHING
    rounded = float(f"{value:.3g}")
    decimals = max(0, 2 - floor(log10(abs(rounded)))) if rounded else 0
    return f"{value:,.{decimals}f}"


def with_interval(figure: Figure) -> str:
    text = number(figure["value"])
    width = relative_width(figure)
    if width is None:
        return text
    if width > 1:
        return f"{text} ±>100%"
    return f"{text} ±{max(width, 0.001):.1%}" if width < 0.0995 else f"{text} ±{width:.0%}"


def size(count: float | None) -> str:
    if count is None:
        return NOTHING
    unit, scale = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20)
    return f"{number(count / scale)} {unit}"


def percent(share: float | None) -> str:
    """A share as a percentage. It is rounded down, so that a near miss does not read as a target met."""
    return NOTHING if share is None else f"{floor(share * 1000 + 1e-9) / 10:g}%"


def duration(seconds: float) -> str:
    """A rough length of time, rounded up."""
    return f"{ceil(seconds / 60)} min" if seconds > 50 else f"{10 * max(1, ceil(seconds / 10))} s"


def ratio(speedup: Figure) -> str:
    """A speedup with its interval, as in "1.25x (1.21-1.29)". Above 1 is faster."""
    value, low, high = speedup["value"], speedup["low"], speedup["high"]
    if value is None or low is None or high is None:
        return "too few trials"
    return f"{value:.2f}x ({low:.2f}-{high:.2f})"
