"""Finds the results files that a user names, and reads them."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from signal import SIG_IGN, SIGINT, signal

from tokenpace.errors import InputError
from tokenpace.history.schema import LeftOut
from tokenpace.history.snapshot import Snapshot, snapshot
from tokenpace.meters.cpu import usable_cores
from tokenpace.results.reading import is_results_file, read_run

_BYTES_A_PROCESS = 16 << 20  # With less to read than this, a process costs more to start than it saves.


def read_snapshots(paths: Sequence[Path]) -> tuple[list[Snapshot], list[LeftOut]]:
    """Read each run once, and put them in date order. Also returns the files that cannot be used."""
    files = list({os.path.realpath(file): file for path in paths for file in _files(path.expanduser())}.values())
    processes = min(len(usable_cores()), len(files), sum(map(_size, files)) // _BYTES_A_PROCESS)
    if processes > 1:
        # Only this process answers Ctrl-C, or each would print a traceback.
        with ProcessPoolExecutor(processes, initializer=signal, initargs=(SIGINT, SIG_IGN)) as pool:
            read = list(pool.map(_read, files, chunksize=len(files) // (16 * processes) + 1))
    else:
        read = list(map(_read, files))
    snapshots, copies = _without_copies([one for one in read if isinstance(one, Snapshot)])
    snapshots.sort(key=lambda one: (one.date, one.beginning[0], one.path))
    return snapshots, [one for one in read if not isinstance(one, Snapshot)] + copies


def _files(path: Path) -> Iterator[Path]:
    """A file itself, or what may be results files in a folder and below it. Hidden ones are passed over."""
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


def _size(file: Path) -> int:
    with suppress(OSError):
        return file.stat().st_size
    return 0


def _read(file: Path) -> Snapshot | LeftOut:
    try:
        return snapshot(read_run(file), file)
    except InputError as error:
        return LeftOut(file=str(file), reason="unusable", message=str(error))


def _without_copies(snapshots: list[Snapshot]) -> tuple[list[Snapshot], list[LeftOut]]:
    """Keep one file of each run, since copies would make the drift look smaller. The fullest one is kept."""
    kept: dict[object, Snapshot] = {}
    copies = []
    for one in sorted(snapshots, key=lambda one: (-one.trials, len(one.path.name))):
        original = kept.setdefault((one.date, one.label, one.beginning), one)
        if original is not one:
            message = f"{one.path} is the same run as {original.path}"
            copies.append(LeftOut(file=str(one.path), reason="copy", message=message))
    return list(kept.values()), copies
