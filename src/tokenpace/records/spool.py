"""A temporary file for what would otherwise fill the memory."""

import os
from array import array
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import mkstemp
from typing import Any
from weakref import finalize

Extent = tuple[int, int]  # an offset in a spool, and a size


class Spool:
    """Bytes to append to and read at any place. Their file is made when first needed, and goes with this object."""

    def __init__(self, is_shared: bool = False) -> None:
        """Make an empty spool. A shared one may be pickled, for another process to read while this one keeps it."""
        self._is_shared = is_shared
        self._path: Path | None = None  # at which another process finds it
        self._size = 0

    @classmethod
    def holding(cls, contents: bytes) -> "Spool":
        """A shared copy of a spool that is on another host."""
        spool = cls(is_shared=True)
        spool.append(contents)
        return spool

    def contents(self) -> bytes:
        return self.read(0, self._size)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_descriptor"}

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self._path, os.O_RDONLY) if self._path else self._create()
        finalize(self, os.close, descriptor)
        return descriptor

    def _create(self) -> int:
        """Make the file. It keeps its name only if it must, since one with none does not outlive even `kill -9`."""
        descriptor, name = mkstemp(prefix="tokenpace-")
        path = Path(name)
        if self._is_shared:
            self._path = _path_in_proc(descriptor) or path
        if self._path == path:
            finalize(self, path.unlink, missing_ok=True)
        else:
            path.unlink()
        return descriptor

    def append(self, data: "bytes | array[Any]") -> Extent:
        offset, left = self._size, memoryview(data).cast("B")
        while left:
            written = os.pwrite(self._descriptor, left, self._size)
            self._size, left = self._size + written, left[written:]
        return offset, self._size - offset

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            raise OSError("a temporary file was cut short")
        return data


def _path_in_proc(descriptor: int) -> Path | None:
    """The path at which Linux lets another process open one of this one's files."""
    path = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    with suppress(OSError):
        return path if os.path.samestat(path.stat(), os.fstat(descriptor)) else None
    return None
