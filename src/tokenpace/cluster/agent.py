"""The node agent: the Ray actor that starts and ends workers on a node.

Ray is sent this module's code, so that it runs even on a node with another tokenpace or none, and can say so. It must
therefore import nothing of tokenpace until that has been checked.
"""

import os
import pickle
from contextlib import suppress
from functools import partial
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

_MOST_REPLIES_AT_ONCE = 64


def installed() -> tuple[str | None, str] | None:
    """Return the installed tokenpace's version, and a digest of its source that tells one commit from another."""
    if not ((spec := find_spec("tokenpace")) and spec.origin):
        return None
    files = sorted(Path(spec.origin).parent.rglob("*.py"))
    digest = sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
    with suppress(PackageNotFoundError):
        return version("tokenpace"), digest
    return None, digest


class NodeAgent:
    """Passes pickled calls and replies on. A worker's output stays out of Ray's logs, and it ends with this actor."""

    def __init__(self) -> None:
        self._workers: dict[int, Any] = {}

    def describe(self) -> tuple[str, str, tuple[str | None, str] | None]:
        """Return this node's id, its address and its tokenpace."""
        import ray

        return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), installed()

    def identify(self, place: int, folder: str) -> Any:
        """Describe this actor's device. It goes to the driver's working folder, if this node has one of that name."""
        import ray

        from tokenpace.cluster.devices import identify

        with suppress(OSError):
            os.chdir(folder)
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # CUDA then numbers GPUs as nvidia-smi does.
        return identify(place, ray.util.get_node_ip_address(), list(map(str, ray.get_gpu_ids())))

    def start(self, key: int, settings: dict[str, Any], who: str) -> None:
        from tokenpace.worker.process import Process, spawn_anew

        self._workers[key] = Process(partial(spawn_anew, settings), lambda _: None, who)
        with suppress(OSError):  # Ray lowers its workers' priority, and only some users may raise it again.
            os.setpriority(os.PRIO_PROCESS, self._workers[key].pid, 0)

    def ask(self, key: int, pickled: bytes) -> None:
        if worker := self._workers.get(key):
            worker.ask(pickle.loads(pickled))

    def replies(self, key: int) -> tuple[list[bytes], bool]:
        """Wait for a worker's next replies, and return them with whether it is still there."""
        worker = self._workers[key]
        replies: list[bytes] = []
        while not replies or (len(replies) < _MOST_REPLIES_AT_ONCE and wait([worker], 0)):
            replies.append(pickle.dumps(reply := worker.receive()))
            if getattr(reply, "is_death", False):
                del self._workers[key]
                return replies, False
        return replies, True

    def end(self, key: int) -> None:
        """End a worker. Its last reply says that it died."""
        if worker := self._workers.get(key):
            worker.kill()
