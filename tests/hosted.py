"""A real engine in the tests' own process, so that its libraries are imported once."""

from tokenpace.records import Case, Job, Request
from tokenpace.worker.host import Host

PROMPTS = [[5, 6, 7, 8, 9, 10, 11, 12], [20, 21, 22], [30, 31, 32, 33, 34]]


def job(prompts=PROMPTS, limits=6, batch=2, ignore_eos=True):
    limits = limits if isinstance(limits, list) else [limits] * len(prompts)
    case = Case(max(map(len, prompts)) if len(prompts) == 1 else None, max(limits), batch)
    return Job(case, list(map(Request, prompts, limits)), ignore_eos)


class Hosted:
    def __init__(self, model, engine="transformers", **settings):
        self.host = Host(lambda _: None)
        settings = {key.replace("__", "."): value for key, value in settings.items()}
        self.ready = self.host.load(f"tokenpace.engines.{engine}", {"model": str(model), "device": "cpu"} | settings)
        self.settings, self.notices = self.ready.loaded.settings, ""

    def run(self, *arguments, **options):
        try:
            self.measured = self.host.run(job(*arguments, **options))
        finally:
            self.host._engine.reset()
        self.notices += " ".join(notice.message for notice in self.measured.notices if notice.code == "no_effect")
        return list(self.measured.outcome.traces)
