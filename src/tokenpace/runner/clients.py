"""Starts a load test's clients, if its worker does not send the requests itself."""

from collections.abc import Sequence
from functools import partial

from tokenpace.plan.options import LoadPlan, Plan
from tokenpace.records import Settings, Variant
from tokenpace.runner.display import Display
from tokenpace.worker.clients import CLIENT_ENGINE
from tokenpace.worker.handle import Rank
from tokenpace.worker.process import Log, Process, spawn_anew
from tokenpace.worker.protocol import Load


class Clients:
    """Starts each variant's load clients as processes on this machine."""

    def __init__(self, plan: Plan, variants: Sequence[Variant], log: Log) -> None:
        self._log = log
        self._counts = {variant.name: plan.clients if isinstance(plan, LoadPlan) else 1 for variant in variants}

    def prepare(self, display: Display) -> None:
        """Raise `InputError` before a server is touched if clients cannot be started. On this machine they can."""

    def resize(self, variant: str, count: int) -> bool:
        """Give a variant so many clients from its next start on, and return whether that is a change."""
        before, self._counts[variant] = self._counts[variant], count
        return before != count

    def start(self, variant: str, settings: Settings) -> dict[Rank, str | None]:
        """Start a variant's clients, if it has any, and ask each to load. Each comes with its host, or None here."""
        count = self._counts[variant]
        clients = self._spawn([f"client {number + 1} of {count}" for number in range(count)], settings)
        for client in clients:
            client.ask(Load(variant, engine=CLIENT_ENGINE))
        return clients

    def _spawn(self, names: list[str], settings: Settings) -> dict[Rank, str | None]:
        if len(names) == 1:  # The variant's own worker is then the client.
            return {}
        return {Process(partial(spawn_anew, settings), self._log, name): None for name in names}

    def close(self) -> None:
        """Release what `prepare` took."""
