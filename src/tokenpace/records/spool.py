"""A temporary file for what would otherwise fill the memory."""

import os
from array import array
from functools import cached_property
from pathlib import Path
from tempfile import mkstemp
from typing import Any
from weakref import finalize


class Spool:
    """It is appended to, and read at any place. Its file is removed once nothing refers to it."""

    def __init__(self, is_shared: bool = False) -> None:
        """A shared one may be pickled, for another process to read while this one keeps it."""
        self._descriptor, self._path = mkstemp(prefix="tokenpace-")
        self.size = 0
        finalize(self, os.close, self._descriptor)
        if is_shared:
            finalize(self, _remove, self._path)
        else:
            _remove(self._path)  # A file with no name does not outlive even `kill -9`.

    def __getstate__(self) -> dict[str, Any]:
        return {"_path": self._path, "size": self.size}

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self._path, os.O_RDONLY)
        finalize(self, os.close, descriptor)
        return descriptor

    def append(self, data: "bytes | array[Any]") -> tuple[int, int]:
        """Write at the end, and return the offset and the size of what was written."""
        offset, left = self.size, memoryview(data).cast("B")
        while left:
            written = os.pwrite(self._descriptor, left, self.size)
            self.size, left = self.size + written, left[written:]
        return offset, self.size - offset

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self._descriptor, size, offset)
        if len(data) < size:
            raise OSError(f"the temporary file {self._path} was cut short")
        return data


def _remove(path: str) -> None:
    Path(path).unlink(missing_ok=True)
