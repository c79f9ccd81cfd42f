"""The warnings that an engine gathers between two calls of its `take_notices`."""

from tokenpace.records import Job, Notice, Settings


class Notices:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pending: list[Notice] = []

    def add(self, code: str, message: str) -> None:
        self._pending.append(Notice(code, message))

    def no_effect(self, key: str, reason: str) -> None:
        value = self._settings[key]
        shown = str(value).lower() if isinstance(value, bool) else value
        self.add("no_effect", f"{key}={shown} changed nothing: {reason}.")

    def check_in_effect(self, found: Settings, *keys: str) -> None:
        for key in keys:
            if self._settings.get(key, "auto") not in ("auto", found[key]):
                self.no_effect(key, f"{key} is {found[key]}")
        if self._settings.get("pipeline") and self._settings.get("ranks", 1) == 1:
            self.no_effect("pipeline", "there is one rank")

    def check_step_size(self, job: Job, default: int | None = None) -> None:
        """A step size matters if a prompt is split by it, or would have been by the engine's own."""
        step, prompt = self._settings.get("prefill_step_size"), job.case.prompt_tokens
        if step and prompt and prompt <= min(step, default or step):
            self.no_effect("prefill_step_size", f"a prompt of {prompt:,} fits in one step")

    def check_template(self, template: object, arguments: dict[str, object]) -> None:
        for name in arguments:
            if name not in f"{template} continue_final_message chat_template":
                self.add("no_effect", f"The chat template makes no use of {name}.")

    def take(self) -> list[Notice]:
        notices, self._pending = self._pending, []
        return notices
