"""Where a variant's ranks run: all on this machine, or one beside each process that a launcher started."""

import socket
from contextlib import ExitStack
from dataclasses import asdict
from itertools import count
from typing import Any

from tokenpace.engines.ranks import LOOPBACK, Place
from tokenpace.errors import InputError, MeasureError
from tokenpace.records import Job, Settings
from tokenpace.worker.handle import Rank, Share
from tokenpace.worker.launchers import Launcher
from tokenpace.worker.link import Link, accept_followers
from tokenpace.worker.process import Log, Process


class Placement:
    def __init__(self, launcher: Launcher | None) -> None:
        self.launcher = launcher
        self._links = accept_followers(launcher) if launcher else []
        self._lives = count()

    def start(self, variant: str, module: str, settings: Settings, log: Log) -> list[Rank]:
        """Ranks that have been asked to load."""
        size = settings.get("ranks", 1)
        if size == 1:
            return [Process.loading(module, settings, log)]
        ports = _free_ports(size)
        if not self.launcher:
            return [Process.loading(module, settings, log, Place(n, size, n, size, ports)) for n in range(size)]
        if size != self.launcher.size:
            raise InputError(f"the launcher started {self.launcher.size} ranks, so ranks is that or 1, not {size}")
        leader, life = Process.loading(module, settings, log, self.launcher.place(ports)), next(self._lives)
        return [leader, *(RemoteRank(link, rank, life, variant, ports) for rank, link in enumerate(self._links, 1))]

    def close(self) -> None:
        for link in self._links:
            link.close()


def _free_ports(number: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(number)]


class RemoteRank:
    """A worker that a follower keeps. Several share a link, and are told apart by their `life`."""

    def __init__(self, link: Link, rank: int, life: int, variant: str, ports: list[int]) -> None:
        self._link, self._rank, self._life = link, rank, life
        link.send(life=life, order="load", variant=variant, ports=ports)

    def fileno(self) -> int:
        return self._link.fileno()

    def ask(self, method: str, *arguments: Any) -> None:
        job: Job = arguments[0]
        requests = [[request.prompt, request.max_tokens] for request in job.requests]
        self._link.send(
            life=self._life, order=method, case=asdict(job.case), requests=requests, ignore_eos=job.ignore_eos
        )

    def receive(self) -> tuple[str, Any]:
        message = self._link.receive()
        if message is None:
            raise MeasureError("error", f"the connection to rank {self._rank} is lost")
        if message["life"] != self._life:
            return "stale", None
        if "refusal" in message:
            raise InputError(f"rank {self._rank}: {message['refusal']}")
        if "status" in message:
            raise MeasureError(message["status"], message["message"], message["is_death"])
        return "result", Share(message["memory_bytes"])  # its CPU time is another machine's

    def stop(self) -> None:
        self._link.send(life=self._life, order="stop")
