"""What it would take to turn unclear verdicts into clear ones."""

from collections.abc import Sequence

from tokenpace.report.numbers import duration
from tokenpace.stats.speedups import USUAL_ROUNDS
from tokenpace.summary.schema import Comparison
from tokenpace.summary.sentences import is_too_noisy, is_vague, lacks_rounds

_WITHIN_REACH_SECONDS = 3600
_TOO_FEW = "There were too few trials to tell: repeat it with --resume and a higher --max-time or -n."


def seconds_to_settle(unclear: Sequence[Comparison]) -> float | None:
    """How much longer a case must be measured to settle all of these, or None if that is out of reach."""
    seconds = [one["more_seconds"] for one in unclear]
    known = [one for one in seconds if one is not None and one <= _WITHIN_REACH_SECONDS]
    return max(known) if known and len(known) == len(seconds) else None


def is_too_short(unclear: Comparison) -> bool:
    """Whether the run was too short to say what would settle this. A longer one also has more rounds."""
    is_short = unclear["method"] == "trials" and unclear["trials"] < USUAL_ROUNDS
    return is_short and unclear["more_seconds"] is None and not is_too_noisy(unclear)


def what_would_settle(unclear: Sequence[Comparison]) -> str:
    """One sentence of advice for these unclear comparisons."""
    if any(one["method"] == "files" for one in unclear):
        return "Separate runs drift apart, so to settle it, measure them as variants of one run."
    if any(map(lacks_rounds, unclear)):
        return "Variants that are loaded one at a time need two rounds for an interval: use --rounds 2 or more."
    if any(is_vague(one["speedup"]) and not is_too_noisy(one) for one in unclear):
        return _TOO_FEW
    within_reach = [one for one in unclear if seconds_to_settle([one])]
    if seconds := seconds_to_settle(within_reach):
        each = " a case" if any(one["case"] != unclear[0]["case"] for one in unclear) else ""
        what = "it" if len(within_reach) == len(unclear) else "some of it"
        how = "--resume with that added to --max-time, or with a higher -n"
        return f"About {duration(seconds)} more{each} may settle {what}, if the estimate holds: {how}."
    if any(map(is_too_short, unclear)):
        return _TOO_FEW
    return (
        "Settling it with more trials is out of reach: try a quieter machine, a wider --margin or, "
        "for models given by name, more --rounds."
    )
