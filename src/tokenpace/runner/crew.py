"""The workers of a run: one a variant, started when first needed."""

from collections.abc import Iterable
from dataclasses import replace

from tokenpace import engines, environment
from tokenpace.errors import InputError
from tokenpace.hardware import disturbances
from tokenpace.plan.options import Plan
from tokenpace.records import Loaded, Variant
from tokenpace.redaction import Redactor
from tokenpace.results.writing import ResultsFile
from tokenpace.runner.display import Display
from tokenpace.worker.handle import Worker
from tokenpace.worker.placement import Placement


class Crew:
    def __init__(
        self,
        plan: Plan,
        variants: list[Variant],
        placement: Placement,
        results: ResultsFile,
        redactor: Redactor,
        display: Display,
    ) -> None:
        self._placement = placement
        self._plan = plan
        self._settings = {variant.name: variant.settings for variant in variants}
        self._results = results
        self._redactor = redactor
        self._display = display
        self._workers: dict[str, Worker] = {}
        self._free_memory = environment.available_memory()

    def __len__(self) -> int:
        return len(self._workers)

    def worker(self, name: str) -> Worker:
        """Loaded and ready."""
        if name not in self._workers:
            self._start(name)
        worker = self._workers[name]
        if worker.is_loading:
            settings = self._settings[name]
            what = name if len(self._settings) > 1 else settings.get("model") or settings.get("url", "the server")
            self._display.stage(self._redactor.text(f"Loading {what}"))
            loaded = worker.finish_loading().loaded
            self._record(replace(loaded, variant=name, settings=self._redactor.value(settings | loaded.settings)))
        return worker

    def start_at_once(self, names: Iterable[str]) -> None:
        """Quicker than one by one, and fairer: a process that loads second can be the faster for it."""
        for name in () if self._placement.launcher else names:  # whose ports can serve one group at a time
            if name not in self._workers and name in self._results.run.loaded:
                self._start(name)

    def _start(self, name: str) -> None:
        settings = self._settings[name]
        module = engines.for_command(self._plan.command, settings).__name__
        ranks = self._placement.start(name, module, settings | self._plan.hidden_settings(), self._log)
        self._workers[name] = Worker(ranks, self._plan.silence(), self._display.detail)

    def _log(self, line: str) -> None:
        self._display.log(self._redactor.text(line))

    def _record(self, loaded: Loaded) -> None:
        first = self._results.run.loaded.get(loaded.variant, loaded)
        before, now = first.settings | first.libraries, loaded.settings | loaded.libraries
        if changes := [f"{key} was {before[key]}, now {now.get(key)}" for key in before if before[key] != now.get(key)]:
            raise InputError(f"cannot add to {self._results.path}, whose trials would not match: {'; '.join(changes)}")
        self._results.add(loaded)
        for notice in disturbances.of_variant(loaded):
            self._results.add(replace(notice, variant=loaded.variant))

    def overfills_memory(self) -> bool:
        """Main memory gives no error when it is full: it swaps, or reads mapped weights from disk again."""
        loaded = [self._results.run.loaded[name] for name in self._workers]
        hosts = self._placement.launcher.size // self._placement.launcher.local_size if self._placement.launcher else 1
        in_main_memory = (
            one for one in loaded if one.memory_kind != "cuda" and not (one.hardware or "").startswith("cuda")
        )
        weights = sum((one.weights_bytes or 0) / min(hosts, one.settings.get("ranks", 1)) for one in in_main_memory)
        return len(loaded) > 1 and weights > 0.8 * self._free_memory

    def stop(self, name: str) -> None:
        if name in self._workers:
            self._workers[name].stop()
            del self._workers[name]

    def stop_all(self) -> None:
        for name in list(self._workers):
            self.stop(name)
