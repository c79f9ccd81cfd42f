"""`load --ray`: the run is led from this machine, and its clients run on the nodes of a cluster."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from urllib.parse import urlsplit

from tokenpace.cluster.handle import Cluster
from tokenpace.errors import InputError
from tokenpace.http.urls import is_loopback
from tokenpace.plan.options import LoadPlan
from tokenpace.records import Settings, Variant
from tokenpace.runner.backend import Backend, LocalBackend
from tokenpace.runner.clients import Clients
from tokenpace.runner.display import Display
from tokenpace.worker.handle import Rank
from tokenpace.worker.placement import Placement
from tokenpace.worker.process import Log


def open_backend(plan: LoadPlan, placement: Placement, display: Display) -> AbstractContextManager[Backend]:
    """Return a backend that measures from this machine, with its clients on the cluster."""
    return nullcontext(LocalBackend(placement, display, ClusterClients))


class ClusterClients(Clients):
    """Starts each variant's load clients on the nodes of a cluster."""

    def __init__(self, plan: LoadPlan, variants: Sequence[Variant], log: Log) -> None:
        super().__init__(plan, variants, log)
        assert plan.ray
        self._cluster = Cluster(plan.ray, log)
        self._count, self._variants = plan.clients, variants

    def prepare(self, display: Display) -> None:
        """Join the cluster and check its nodes."""
        display.stage("Joining the Ray cluster")
        if self._cluster.connect() and any(_is_on_loopback(variant.settings) for variant in self._variants):
            raise InputError(
                "the cluster's other hosts cannot reach a server on loopback, as a launched one is: "
                "give a URL that every node can reach"
            )
        self._cluster.nodes(self._count, len(self._variants))

    def _spawn(self, names: list[str], settings: Settings) -> dict[Rank, str | None]:
        nodes = self._cluster.nodes(self._count, len(self._variants))
        return {
            self._cluster.start(place, settings, f"{names[place]} on {node.address}"): node.id
            for place, node in enumerate(nodes)
        }

    def close(self) -> None:
        self._cluster.close()


def _is_on_loopback(settings: Settings) -> bool:
    url = settings.get("url", "")
    with suppress(ValueError):  # It is a bad URL, of which the engine will say more.
        host = urlsplit(url if "://" in url else f"//{url}").hostname or ""
        return "launch" in settings or is_loopback(host)
    return False
