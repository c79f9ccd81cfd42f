"""How many seconds longer one variant's passes take than another's, from their profiles."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median as middle

from tokenpace.records.profile import Part, PartTimes, Pass, Phase
from tokenpace.stats.intervals import Estimate, median
from tokenpace.stats.speedups import LEAST_ROUNDS, Verdict, verdict

Pair = tuple[Pass, Pass]  # the baseline's, and the variant's


@dataclass(frozen=True)
class Pairs:
    """Profiled passes of two variants on the same prompts, in groups whose errors are independent of each other."""

    groups: list[list[Pair]]
    rounds: int


def paired_passes(baseline: Sequence[PartTimes], variant: Sequence[PartTimes], phase: Phase) -> Pairs:
    """Pair the passes of two rows.

    Where the variants took turns, each pair met the same speed of the machine, and is a group of its own. Otherwise a
    slow spell moves all of a job's pairs alike or, if the variants were loaded one at a time, all of a round's.
    """
    theirs = {(job.round, job.index): job for job in variant}
    groups: dict[tuple[int, ...], list[Pair]] = defaultdict(list)
    for job in baseline:
        if not (other := theirs.get((job.round, job.index))):
            continue
        others = {(one.batch, one.step): one for one in other.passes if one.parts}
        depth = 1 if job.alone else 4 if job.took_turns and other.took_turns else 2
        for one in job.passes:
            if one.parts and one.phase == phase and (partner := others.get((one.batch, one.step))):
                groups[(job.round, job.index, one.batch, one.step)[:depth]].append((one, partner))
    return Pairs(list(groups.values()), len({key[0] for key in groups}))


def difference(pairs: Pairs, part: Part | None, alpha: float, margin: float, rounds: int) -> tuple[Estimate, Verdict]:
    """The median seconds that the variant loses in a part, or with no part in a whole pass, and the verdict on them.

    `rounds` is the number of times that the two were started anew.
    """

    def seconds(one: Pass) -> float:
        return (one.parts or {}).get(part, 0) if part else one.seconds

    losses = [middle(seconds(new) - seconds(old) for old, new in group) for group in pairs.groups]
    usual = middle(seconds(old) for group in pairs.groups for old, _ in group)
    loss = median(losses, alpha)
    gain = Estimate(-loss.centre, loss.half_widths and (loss.half_widths[1], loss.half_widths[0]))
    return loss, verdict(gain, margin * usual, covers_processes=rounds >= LEAST_ROUNDS)
