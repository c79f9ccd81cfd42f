"""Picks the runs of one experiment out of all that were read."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from tokenpace.history.schema import LeftOut
from tokenpace.history.snapshot import Snapshot, canonical
from tokenpace.naming import flag_name


def main_experiment(snapshots: Sequence[Snapshot]) -> tuple[list[Snapshot], list[LeftOut]]:
    """Keep the experiment with the most runs, or of two such the one that ran last.

    Runs are of one experiment if they have a row in common, or are linked by runs that do. So cases and variants can
    come and go, and the budget, the seed and the machine can change.
    """
    parents = list(range(len(snapshots)))

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    last_with: dict[Hashable, int] = {}
    for number, one in enumerate(snapshots):
        for row in _rows(one):
            parents[root(last_with.get(row, number))] = number  # An experiment's root is its latest run.
            last_with[row] = number
    sizes = Counter(map(root, range(len(snapshots))))
    main = max(sizes, key=lambda latest: (sizes[latest], latest))
    kept = [one for number, one in enumerate(snapshots) if root(number) == main]
    others = (one for number, one in enumerate(snapshots) if root(number) != main)
    return kept, [_left_out(one, kept[-1]) for one in others]


def _rows(snapshot: Snapshot) -> Iterator[Hashable]:
    """Two keys for each row: by its variant's name, and by its settings, since adding a variant renames the first."""
    work = (snapshot.command, canonical(snapshot.work))
    for name, variant in snapshot.variants.items():
        for identity in ((name, variant.model), canonical(variant.settings)):
            yield from ((work, identity, case) for case in variant.readings)


def _left_out(other: Snapshot, main: Snapshot) -> LeftOut:
    message = f"{other.path} is of another experiment: {_difference(other, main)}"
    return LeftOut(file=str(other.path), reason="other_experiment", message=message)


def _difference(other: Snapshot, main: Snapshot) -> str:
    if other.command != main.command:
        return f"it is from `tokenpace {other.command}`"
    models, main_models = ({variant.model for variant in one.variants.values()} for one in (other, main))
    if models.isdisjoint(main_models):
        return f"its model is {', '.join(sorted(models))}"
    if keys := [key for key in other.work | main.work if other.work.get(key) != main.work.get(key)]:
        names = ("prompts" if key.endswith("_digest") else flag_name(key) for key in keys)
        return f"it differs in its {', '.join(names)}"
    cases, main_cases = ({case for each in one.variants.values() for case in each.readings} for one in (other, main))
    return "it has other cases" if cases.isdisjoint(main_cases) else "it has other variants"
