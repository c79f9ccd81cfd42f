"""Numbers for people: three significant digits, and units."""

from math import ceil, floor, log10

from tokenpace.stats.intervals import Figure, relative_width

NOTHING = "-"
_MOST_LOPSIDED = 0.025  # the difference between an interval's arms, as a share of the value
_WIDEST = 50  # Ends that are further apart than this many times tell a reader nothing.


def number(value: float | None) -> str:
    """A figure to three digits, or to its units if it has more."""
    if value is None:
        return NOTHING
    rounded = float(f"{value:.3g}")
    decimals = max(0, 2 - floor(log10(abs(rounded)))) if rounded else 0
    return f"{value:,.{decimals}f}"


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def rough(value: float | None) -> str:
    """A figure that is known only roughly, to two digits."""
    return NOTHING if value is None else f"~{two_digits(value):,.10g}"


def with_interval(figure: Figure, unit: str = "") -> str:
    """A figure as "100 ±3.0%" or, where its interval is wide or lopsided, as "166 (10.0-176)"."""
    value, low, high, width = figure["value"], figure["low"], figure["high"], relative_width(figure)
    unit = unit and f" {unit}"
    if value is None or low is None or high is None or width is None:
        return number(value) + unit
    if high > _WIDEST * low:
        return rough(value) + unit
    if width >= 0.0995 or abs((high - value) - (value - low)) > _MOST_LOPSIDED * value:
        return f"{number(value)}{unit} ({number(low)}-{number(high)})"
    return f"{number(value)}{unit} ±{max(width, 0.001):.1%}"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if 0.1 <= amount < 100 else f"${number(amount)}"


def size(count: float | None) -> str:
    if count is None:
        return NOTHING
    unit, scale = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20)
    return f"{number(count / scale)} {unit}"


def percent(share: float | None) -> str:
    """A share as a percentage. It is rounded down, so that a near miss does not read as a target met."""
    return NOTHING if share is None else f"{floor(share * 1000 + 1e-9) / 10:g}%"


def duration(seconds: float) -> str:
    """An estimate of time, rounded up."""
    return f"{ceil(seconds / 60)} min" if seconds > 50 else f"{10 * max(1, ceil(seconds / 10))} s"


def time_taken(seconds: float) -> str:
    """A length of time that was measured or set."""
    amount, unit = (seconds / 60, "min") if seconds >= 120 else (seconds, "s")
    return f"{float(f'{amount:.3g}'):,g} {unit}"
