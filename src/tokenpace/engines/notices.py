"""The warnings that an engine gathers until its worker sends them on, and the checks that engines share."""

from typing import Any

from tokenpace.records import Job, Notice, Settings


class Notices:
    """Collects one engine's warnings, and knows the settings that were asked for."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pending: list[Notice] = []

    def add(self, kind: str, /, **fields: Any) -> None:
        self._pending.append(Notice(kind, fields))

    def extend(self, notices: list[Notice]) -> None:
        self._pending += notices

    def no_effect(self, setting: str, cause: str, /, **fields: Any) -> None:
        """Warn that a setting changed nothing."""
        self.add(f"no_effect.{cause}", setting=setting, value=self._settings[setting], **fields)

    def check_in_effect(self, found: Settings, *settings: str) -> None:
        """Warn of each of these settings whose value in the loaded model is not the one asked for."""
        for setting in settings:
            if self._settings.get(setting, "auto") not in ("auto", found[setting]):
                self.no_effect(setting, "overridden", found=found[setting])
        if self._settings.get("pipeline") and self._settings.get("ranks", 1) == 1:
            self.no_effect("pipeline", "one_rank")

    def check_step_size(self, job: Job, default: int | None = None) -> None:
        """Warn if `prefill_step_size` has no effect, because the prompt fits in one chunk with or without it."""
        step, prompt = self._settings.get("prefill_step_size"), job.case.prompt_tokens
        if step and prompt and prompt <= min(step, default or step):
            self.no_effect("prefill_step_size", "one_step", prompt=prompt)

    def check_template(self, template: object, arguments: dict[str, object]) -> None:
        """Warn of arguments that neither the chat template nor the library that applies it reads."""
        for name in arguments:
            if name not in f"{template} continue_final_message chat_template":
                self.add("no_effect.template_argument", name=name)

    def take(self) -> list[Notice]:
        notices, self._pending = self._pending, []
        return notices
