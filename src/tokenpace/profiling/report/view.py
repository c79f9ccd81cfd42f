"""A profile's figures, grouped as its sentences, tables and charts need them, and the words that those share."""

from dataclasses import dataclass, field

from tokenpace.records.profile import KINDS, Kind, Part, Phase
from tokenpace.report.numbers import number
from tokenpace.stats.intervals import Figure
from tokenpace.summary.schema import Figures
from tokenpace.summary.schema.profile import Difference, PartFigures, PhaseFigures
from tokenpace.summary.sentences import cases_text, varying_sizes

PHASE_NAMES: dict[Phase, str] = {"decode": "Decoding", "prefill": "Prefill"}  # in the order of a report
PASS_NAMES: dict[Phase, str] = {"decode": "a step", "prefill": "a prefill"}
UNITS: dict[Phase, str] = {"decode": "ms a step", "prefill": "ms"}
_KIND_NAMES: dict[Kind, str] = {
    "matmul": "matrix products",
    "attention": "attention kernels",
    "other": "other operators",
    "outside": "outside operators",
}


@dataclass
class Breakdown:
    """One variant's time in one phase of one case."""

    whole: PhaseFigures
    parts: dict[Part, PartFigures] = field(default_factory=dict)
    differences: dict[Part | None, Difference] = field(default_factory=dict)  # from its baseline; None is the whole

    @property
    def name(self) -> str:
        return self.whole["variant"]

    @property
    def kinds(self) -> dict[Kind, float] | None:
        """The milliseconds of each kind of work, if the row was traced."""
        known = [part["kinds"] for part in self.parts.values() if part["kinds"]]
        return {kind: sum(one[kind] for one in known) for kind in KINDS} if known else None


@dataclass
class Group:
    """One phase of one case, with the baseline's breakdown first."""

    phase: Phase
    case: str  # the sizes that set it apart, so empty if there is one case
    breakdowns: list[Breakdown]

    @property
    def title(self) -> str:
        return PHASE_NAMES[self.phase] + (f" at {self.case}" if self.case else "")

    def kind_name(self, kind: Kind) -> str:
        on_gpu = [one.whole["on_gpu"] for one in self.breakdowns if one.kinds]
        if kind != "outside" or not any(on_gpu):
            return _KIND_NAMES[kind]
        return "device idle" if all(on_gpu) else "idle or outside operators"

    def parts(self) -> list[Part]:
        """The parts that took any time, the longest first."""
        longest = {part: max(one.parts[part]["ms"] for one in self.breakdowns) for part in self.breakdowns[0].parts}
        return sorted((part for part, ms in longest.items() if ms), key=lambda part: -longest[part])


def groups(figures: Figures) -> list[Group]:
    """Each case's decoding, and then its prefill."""

    def key(item: PhaseFigures | PartFigures | Difference) -> tuple[str, Phase, str]:
        return str(item["case"]), item["phase"], item["variant"]

    breakdowns = {key(whole): Breakdown(whole) for whole in figures.get("profile_phases", [])}
    for part in figures.get("profile", []):
        breakdowns[key(part)].parts[part["part"]] = part
    for difference in figures.get("profile_differences", []):
        breakdowns[key(difference)].differences[difference["part"]] = difference
    varying = varying_sizes(row["case"] for row in figures["rows"])
    found: dict[str, dict[Phase, Group]] = {}
    for (case, phase, _), one in breakdowns.items():
        group = Group(phase, cases_text([one.whole["case"]], varying), [])
        found.setdefault(case, {}).setdefault(phase, group).breakdowns.append(one)
    return [by_phase[phase] for by_phase in found.values() for phase in PHASE_NAMES if phase in by_phase]


def milliseconds(value: float) -> str:
    """Three digits, but no finer than a hundredth."""
    return number(value) if abs(value) >= 1 else f"{value:.2f}"


def signed(value: float) -> str:
    return ("-" if round(value, 2) < 0 else "+") + milliseconds(abs(value))


def with_range(difference: Figure, unit: str = "") -> str:
    """A difference with its interval, as in "+11.0 ms (+7.20 to +14.8)"."""
    value, low, high = difference["value"], difference["low"], difference["high"]
    ends = "" if low is None or high is None else f" ({signed(low)} to {signed(high)})"
    return f"{signed(value or 0)}{unit}{ends}"


def share_text(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 else "<1%"
