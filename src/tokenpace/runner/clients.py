"""Where a load test's clients run, if its worker does not send the requests itself: here, or on a Ray cluster."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

from tokenpace.cluster.handle import Cluster
from tokenpace.errors import InputError
from tokenpace.http.urls import is_loopback
from tokenpace.plan.options import LoadPlan, Plan
from tokenpace.records import Settings, Variant
from tokenpace.runner.display import Display
from tokenpace.worker.clients import CLIENT_ENGINE
from tokenpace.worker.handle import Rank
from tokenpace.worker.process import Log, Process, spawn_anew
from tokenpace.worker.protocol import Load


class Clients:
    """Starts each variant's load clients, as processes here or on the nodes of a cluster."""

    def __init__(self, plan: Plan, variants: Sequence[Variant], log: Log) -> None:
        self._count, self._address = (plan.clients, plan.ray) if isinstance(plan, LoadPlan) else (1, None)
        self._variants, self._log = variants, log
        self._cluster: Cluster | None = None
        self._counts = {variant.name: self._count for variant in variants}

    def resize(self, variant: str, count: int) -> bool:
        """Give a variant so many clients from its next start on, and return whether that is a change."""
        before, self._counts[variant] = self._counts[variant], count
        return before != count

    def join_cluster(self, display: Display) -> None:
        """Join any cluster and check its nodes, so that what is wrong with it is found before a server is touched."""
        if not self._address:
            return
        display.stage("Joining the Ray cluster")
        self._cluster = Cluster(self._address, self._log)
        if self._cluster.connect() and any(_is_on_loopback(variant.settings) for variant in self._variants):
            raise InputError(
                "the cluster's other hosts cannot reach a server on loopback, as a launched one is: "
                "give a URL that every node can reach"
            )
        self._cluster.nodes(self._count, len(self._variants))

    def start(self, variant: str, settings: Settings) -> dict[Rank, str | None]:
        """Start a variant's clients, if it has any, and ask each to load. Each comes with its host, or None here."""
        count = self._counts[variant]
        names = [f"client {number + 1} of {count}" for number in range(count)]
        clients: dict[Rank, str | None] = {}
        if self._cluster:
            for place, node in enumerate(self._cluster.nodes(self._count, len(self._variants))):
                clients[self._cluster.start(place, settings, f"{names[place]} on {node.address}")] = node.id
        elif count > 1:
            clients = {Process(partial(spawn_anew, settings), self._log, name): None for name in names}
        for client in clients:
            client.ask(Load(variant, engine=CLIENT_ENGINE))
        return clients

    def close(self) -> None:
        if self._cluster:
            self._cluster.close()


def _is_on_loopback(settings: Settings) -> bool:
    url = settings.get("url", "")
    with suppress(ValueError):  # It is a bad URL, of which the engine will say more.
        host = urlsplit(url if "://" in url else f"//{url}").hostname or ""
        return "launch" in settings or is_loopback(host)
    return False
