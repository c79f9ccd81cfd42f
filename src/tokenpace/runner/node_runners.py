"""The driver's handles on the processes that run `on_node.py`, one for each device of a cluster."""

from typing import Any

from tokenpace.cluster.devices import Device
from tokenpace.cluster.handle import Cluster, ClusterRank
from tokenpace.runner import on_node
from tokenpace.worker.protocol import Invoke


class NodeRunners:
    """Keeps a device's runner from one call to the next, since starting one takes a second or more.

    A runner loads no model: each task starts and stops workers of its own.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._by_place: dict[int, ClusterRank] = {}

    def call(self, device: Device, function: str, *arguments: Any) -> ClusterRank:
        """Call a function of `on_node` on a device, and return the runner from which its replies will come."""
        if device.place not in self._by_place:
            self._by_place[device.place] = self._cluster.start(device.place, {}, f"the runner on {device}")
        runner = self._by_place[device.place]
        runner.ask(Invoke(on_node.__name__, function, arguments, reports=True))
        return runner

    def stop(self, device: Device) -> None:
        """End a device's runner, if it has one. A later call starts another."""
        if runner := self._by_place.pop(device.place, None):
            runner.stop()

    def renew(self, device: Device) -> bool:
        """Reserve a device again after Ray ended all that ran there, and return whether that worked."""
        return self._cluster.renew(device)

    def close(self) -> None:
        while self._by_place:
            self._by_place.popitem()[1].stop()
