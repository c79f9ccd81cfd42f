"""Brings a model's files into the system's page cache before their load is timed.

Otherwise the first variant would read them from the disk and the next from memory, and `load_s` would compare the two.
"""

import mmap
import os
from collections.abc import Sequence
from pathlib import Path

from tokenpace.engines import Progress

_WINDOW_BYTES = 1 << 30


def warm(files: Sequence[Path], progress: Progress) -> None:
    """Touch one byte of every page. Nothing is copied, so this costs little when the files are cached already."""
    if sum(file.stat().st_size for file in files) > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
        return  # The last pages would push the first ones out, so every load is cold whatever is done here.
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as opened:
            for offset in range(0, size, _WINDOW_BYTES):
                progress("reading the weights")
                length = min(_WINDOW_BYTES, size - offset)
                with mmap.mmap(opened.fileno(), length, offset=offset, access=mmap.ACCESS_READ) as window:
                    window[:: mmap.PAGESIZE]
