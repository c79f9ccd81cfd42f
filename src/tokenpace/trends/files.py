"""Finds and reads the results files that a user names, and chooses those that make up one history."""

import os
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tokenpace.errors import InputError
from tokenpace.naming import flag_name
from tokenpace.results.reading import is_results_file, read_run
from tokenpace.trends.schema import LeftOut
from tokenpace.trends.snapshot import Snapshot, canonical, snapshot

_MAX_NAMED = 3


def read_snapshots(paths: Sequence[Path]) -> tuple[list[Snapshot], list[LeftOut]]:
    """Return the runs of the main experiment in date order, and the files that were left out.

    Raises InputError if no file can be used.
    """
    files = {os.path.realpath(file): file for path in paths for file in _files(path.expanduser())}
    snapshots, unusable = [], []
    for file in files.values():
        try:
            snapshots.append(snapshot(read_run(file), file))
        except InputError as error:
            unusable.append(LeftOut(file=str(file), reason="unusable", message=str(error)))
    if not snapshots:
        raise InputError(_why_empty(paths, unusable))
    snapshots, copies = _without_copies(snapshots)
    snapshots, others = _main_experiment(sorted(snapshots, key=lambda one: (one.date, one.first_trial[0], one.path)))
    return snapshots, unusable + copies + others


def _files(path: Path) -> Iterator[Path]:
    """Yield a file itself, or the likely results files in a folder and below it, except hidden ones."""
    if not os.path.exists(path):  # noqa: PTH110 (Path raises where a name is too long or a folder is closed)
        raise InputError(f"there is no file or folder {path}")
    if not path.is_dir():
        yield path
        return

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    for folder, folders, names in os.walk(path, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from filter(_may_be_results, (Path(folder, name) for name in sorted(names) if not name.startswith(".")))


def _may_be_results(file: Path) -> bool:
    with suppress(OSError):
        return (".jsonl" in file.name.lower() and not file.is_fifo()) or is_results_file(file)
    return False


def _why_empty(paths: Sequence[Path], left_out: list[LeftOut]) -> str:
    if not left_out:
        return f"there are no results files (the .jsonl files that runs save) in {', '.join(map(str, paths))}"
    more = f"; and {len(left_out) - _MAX_NAMED:,} more" if len(left_out) > _MAX_NAMED else ""
    return f"no file can be used: {'; '.join(one['message'] for one in left_out[:_MAX_NAMED])}{more}"


def _without_copies(snapshots: list[Snapshot]) -> tuple[list[Snapshot], list[LeftOut]]:
    """Return the fullest file of each run, and its copies, which would make the drift look smaller."""
    kept: dict[object, Snapshot] = {}
    copies = []
    for one in sorted(snapshots, key=lambda one: (-one.trials, len(one.path.name))):
        original = kept.setdefault((one.date, one.label, one.first_trial), one)
        if original is not one:
            message = f"{one.path} is the same run as {original.path}"
            copies.append(LeftOut(file=str(one.path), reason="copy", message=message))
    return list(kept.values()), copies


def _main_experiment(snapshots: Sequence[Snapshot]) -> tuple[list[Snapshot], list[LeftOut]]:
    """Return the runs of the experiment that has the most (on a tie, the one that ran last), and the other files.

    Runs are of one experiment if they have a row in common, or are linked by runs that do. So cases and variants can
    come and go, and the budget, the seed and the machine can change.
    """
    parents = list(range(len(snapshots)))

    def root(number: int) -> int:  # of a union-find forest
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    last_with: dict[Hashable, int] = {}
    for number, one in enumerate(snapshots):
        for row in _row_keys(one):
            parents[root(last_with.get(row, number))] = number  # An experiment's root is its latest run.
            last_with[row] = number
    sizes = Counter(map(root, range(len(snapshots))))
    main = max(sizes, key=lambda latest: (sizes[latest], latest))
    kept = [one for number, one in enumerate(snapshots) if root(number) == main]
    others = (one for number, one in enumerate(snapshots) if root(number) != main)
    return kept, [_left_out(one, kept[-1]) for one in others]


def _row_keys(snapshot: Snapshot) -> Iterator[Hashable]:
    """Yield two keys for each row: by its variant's name and by its settings, as adding a variant renames the first."""
    work = (snapshot.command, canonical(snapshot.work))
    for name, variant in snapshot.variants.items():
        for identity in ((name, variant.model), canonical(variant.settings)):
            yield from ((work, identity, case) for case in variant.readings)


def _left_out(other: Snapshot, main: Snapshot) -> LeftOut:
    message = f"{other.path} is of another experiment: {_difference(other, main)}"
    return LeftOut(file=str(other.path), reason="other_experiment", message=message)


def _difference(other: Snapshot, main: Snapshot) -> str:
    """Return a clause that says how a run differs from the main experiment."""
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
