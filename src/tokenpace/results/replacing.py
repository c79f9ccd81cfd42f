"""Writes a file whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """Give a new file that takes the target's place at the end of the block. After an error the target is as it was.

    A device, a pipe or an open descriptor, such as /dev/stdout, cannot be replaced, and is written to.
    """
    is_descriptor = target.absolute().parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
    if target.exists() and (is_descriptor or not target.is_file()):
        with target.open("ab") as file:
            yield file
        return
    real = Path(os.path.realpath(target))  # A symbolic link stays one.
    if real.exists() and not os.access(real, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = real.with_name(f".tokenpace-{uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            if real.exists():
                shutil.copymode(real, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())  # Some file systems tell of a full disk only now.
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)
