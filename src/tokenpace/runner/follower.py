"""What every rank but 0 does under a launcher: keeps a worker beside it, and relays rank 0's orders."""

from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import wait
from typing import Any

from tokenpace import engines
from tokenpace.errors import InputError, MeasureError
from tokenpace.plan import grid
from tokenpace.plan.options import Plan
from tokenpace.records import Case, Job, Request
from tokenpace.redaction import Redactor
from tokenpace.worker.handle import share_of
from tokenpace.worker.launchers import Launcher
from tokenpace.worker.link import connect_to_leader
from tokenpace.worker.process import Log, Process


class Follower:
    """Its own errors go to rank 0, which alone prints."""

    def __init__(self, launcher: Launcher, build_plan: Callable[[], Plan], log: Log) -> None:
        self._launcher = launcher
        self._build_plan = build_plan
        self._log = log
        self._redactor = Redactor({})
        self._workers: dict[int, Process] = {}
        self._awaited: dict[Any, int] = {}

    def serve(self) -> None:
        """Until rank 0 hangs up."""
        with closing(connect_to_leader(self._launcher)) as self._link:
            try:
                while True:
                    ready = wait([self._link, *self._awaited])[0]  # type: ignore[list-item]
                    if ready in self._awaited:
                        self._reporting(self._awaited[ready], self._relay, ready)
                    elif order := self._link.receive():
                        self._reporting(order["life"], self._obey, order)
                    else:
                        return
            finally:
                for worker in self._workers.values():
                    worker.stop()

    def _reporting(self, life: int, step: Callable[[int, Any], None], subject: Any) -> None:
        try:
            step(life, subject)
        except InputError as error:
            self._stop(life)
            self._link.send(life=life, refusal=self._redactor.text(str(error)))
        except MeasureError as error:
            self._stop(life)
            message = self._redactor.text(error.message)
            self._link.send(life=life, status=error.status, message=message, is_death=error.is_death)

    def _obey(self, life: int, order: dict[str, Any]) -> None:
        if order["order"] == "load":
            self._workers[life] = self._load(order["variant"], order["ports"])
        elif order["order"] == "run" and life in self._workers:
            requests = [Request(*request) for request in order["requests"]]
            self._workers[life].ask("run", Job(Case(**order["case"]), requests, order["ignore_eos"]))
        else:
            self._stop(life)
            return
        self._awaited[self._workers[life]] = life

    def _load(self, name: str, ports: list[int]) -> Process:
        variants = grid.variants(self._build_plan(), self._launcher.defaults)
        self._redactor = Redactor([variant.settings for variant in variants])
        for variant in variants:
            if self._redactor.text(variant.name) == name and variant.settings["ranks"] == self._launcher.size:
                module, place = engines.for_command("run", variant.settings).__name__, self._launcher.place(ports)
                return Process.loading(
                    module, variant.settings, lambda line: self._log(self._redactor.text(line)), place
                )
        raise InputError(f"it has no variant {name!r}: give every host the same command")

    def _relay(self, life: int, worker: Process) -> None:
        kind, value = worker.receive()
        if kind == "result":
            del self._awaited[worker]
            self._link.send(life=life, memory_bytes=share_of(value).memory_bytes)

    def _stop(self, life: int) -> None:
        if worker := self._workers.pop(life, None):
            self._awaited.pop(worker, None)
            worker.stop()
