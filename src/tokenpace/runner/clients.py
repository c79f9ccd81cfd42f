"""Where a load test's clients run, if its worker does not send the requests itself."""

from functools import partial

from tokenpace.plan.options import LoadPlan, Plan
from tokenpace.records import Settings
from tokenpace.worker.clients import CLIENT_ENGINE
from tokenpace.worker.handle import Rank
from tokenpace.worker.process import Log, Process
from tokenpace.worker.protocol import Load
from tokenpace.worker.spawning import spawn_anew


class Clients:
    def __init__(self, plan: Plan, log: Log) -> None:
        self._count = plan.clients if isinstance(plan, LoadPlan) else 1
        self._log = log

    def start(self, variant: str, settings: Settings) -> dict[Rank, str | None]:
        """Start a variant's clients, if it has any, and ask each to load. Each comes with its host, or None here."""
        clients: dict[Rank, str | None] = {}
        for number in range(self._count if self._count > 1 else 0):
            clients[Process(partial(spawn_anew, settings), self._log, f"client {number + 1} of {self._count}")] = None
        for client in clients:
            client.ask(Load(variant, engine=CLIENT_ENGINE))
        return clients
