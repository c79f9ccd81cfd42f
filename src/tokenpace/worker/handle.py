"""The parent's handle on a variant: one process, or several ranks that are all asked the same."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Any, Protocol

from tokenpace.engines import Progress
from tokenpace.errors import InputError, MeasureError
from tokenpace.records import Conversation, Job, Prompt, Settings, Trace
from tokenpace.worker.host import Measured, Ready
from tokenpace.worker.process import Process

# Loading is silent for long stretches, so a short --timeout meant for trials must not cut it off.
_LEAST_LOAD_TIMEOUT = 900.0
_WAIT_FOR_THE_CAUSE = 1.0


class Rank(Protocol):
    """A process, here or on another host."""

    def fileno(self) -> int: ...

    def ask(self, method: str, *arguments: Any) -> None: ...

    def receive(self) -> tuple[str, Any]: ...

    def stop(self) -> None: ...


@dataclass(frozen=True)
class Share:
    """A rank's part of what is added up over ranks. All else is rank 0's to say."""

    memory_bytes: int | None  # its weights once loaded, and its peak after a job
    cpu_s: float = 0.0


def share_of(result: Ready | Measured | Share) -> Share:
    if isinstance(result, Ready):
        return Share(result.loaded.weights_bytes)
    return Share(result.peak_memory_bytes, result.cpu_s) if isinstance(result, Measured) else result


def _total(shares: Sequence[Share]) -> int | None:
    known = [share.memory_bytes for share in shares if share.memory_bytes is not None]
    return sum(known) if len(known) == len(shares) else None


class Worker:
    """Calls block, and raise `MeasureError` or `InputError`."""

    ready: Ready

    def __init__(self, ranks: Sequence[Rank], timeout: float, progress: Progress) -> None:
        """The ranks have been asked to load."""
        self.is_loading = True
        self._ranks = ranks
        self._timeout = timeout
        self._progress = progress

    def finish_loading(self) -> Ready:
        results = self._answers(self._ranks, max(self._timeout, _LEAST_LOAD_TIMEOUT))
        loaded = replace(results[0].loaded, weights_bytes=_total(list(map(share_of, results))))
        self.ready, self.is_loading = Ready(loaded, results[0].alphabet), False
        return self.ready

    def encode(self, prompts: Sequence[str | Conversation], template_args: dict[str, Any]) -> list[Prompt]:
        self._ranks[0].ask("encode", prompts, template_args)
        encoded: list[Prompt] = self._answers(self._ranks[:1], _LEAST_LOAD_TIMEOUT)[0]
        return encoded

    def run(self, job: Job) -> Measured:
        self._traces: list[Trace] = []
        for rank in self._ranks:
            rank.ask("run", job)
        results = self._answers(self._ranks, self._timeout)
        measured: Measured = results[0]
        measured.outcome.traces, shares = self._traces, list(map(share_of, results))
        return replace(
            measured,
            peak_memory_bytes=_total(shares),
            cpu_s=sum(share.cpu_s for share in shares),
            rank_peaks=[share.memory_bytes for share in shares] if len(shares) > 1 else None,
        )

    def _answers(self, ranks: Sequence[Rank], timeout: float) -> list[Any]:
        results: dict[Rank, Any] = {}
        while pending := [rank for rank in ranks if rank not in results]:
            if not (ready := _readable(pending, timeout)):
                raise MeasureError("timeout", f"no answer within {timeout:g} s. If it is just slow, raise --timeout.")
            try:
                kind, value = ready[0].receive()
            except (MeasureError, InputError) as error:
                raise _cause(error, [rank for rank in pending if rank is not ready[0]]) from None
            if kind == "result":
                results[ready[0]] = value
            elif ready[0] is ranks[0] and kind == "traces":
                self._traces += value
            elif ready[0] is ranks[0]:
                self._progress(value)
        return [results[rank] for rank in ranks]

    def stop(self) -> None:
        for rank in self._ranks:
            rank.stop()


def call_in_worker(settings: Settings, module: str, function: str, *arguments: Any) -> Any:
    """For work other than an engine's that needs a heavy library."""
    process = Process(settings, lambda _: None)
    try:
        process.ask("call", module, function, *arguments)
        if not _readable([process], _LEAST_LOAD_TIMEOUT):
            raise MeasureError("timeout", f"no answer within {_LEAST_LOAD_TIMEOUT:g} s")
        return process.receive()[1]
    finally:
        process.stop()


def _readable(ranks: list[Any], timeout: float) -> list[Any]:
    return wait(ranks, timeout)  # which takes anything with a fileno, though it is not typed so


def _cause(error: Exception, others: list[Rank]) -> Exception:
    """A rank that fails takes the others with it, and they may be heard first."""

    def is_a_cause(error: Exception) -> bool:
        return not isinstance(error, MeasureError) or error.is_death or error.status != "error"

    while others and not is_a_cause(error) and (ready := _readable(others, _WAIT_FOR_THE_CAUSE)):
        try:
            if ready[0].receive()[0] == "result":
                others.remove(ready[0])
        except (MeasureError, InputError) as other:
            others.remove(ready[0])
            error = other if is_a_cause(other) else error
    return error
