"""Warns where a speculating variant's acceptance says nothing of real use."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from tokenpace.records import Loaded, Notice, Run, Trace, notice
from tokenpace.records.speculation import speculative_setting

# The servers' methods that draft from the answers to earlier requests.
_REMEMBERING = re.compile(r"ngram[-_]mod\b(?!-)|ngram[-_]cache|--spec[-_]default|\bsuffix\b")


def speculation_notices(run: Run) -> Iterator[Notice]:
    """Warn of each speculating variant that drafted nothing, or whose acceptance was not that of real text."""
    for name, loaded in run.loaded.items():
        if setting := speculative_setting(loaded.settings):
            groups = [trial.traces for case in run.experiment.cases for trial in run.trials(name, case)]
            if any(groups) and all(trace.drafted_tokens == 0 for trace in chain(*groups)):
                yield replace(notice("no_effect.no_drafts", setting=setting), variant=name)
            if any(groups) and (unreal := _unreal_acceptance(run, loaded, chain(*groups))):
                yield replace(unreal, variant=name)


def _unreal_acceptance(run: Run, loaded: Loaded, traces: Iterable[Trace]) -> Notice | None:
    settings = loaded.settings
    if settings.get("random_weights"):
        return notice("unreal_acceptance.random_weights")
    is_synthetic = any(case.prompt_tokens for case in run.experiment.cases)
    if is_synthetic and not (run.experiment.options.get("corpus") and loaded.vocabulary):
        return notice("unreal_acceptance.random_prompts")
    if method := _REMEMBERING.search(f"{settings.get('server_args')} {settings.get('env.LLAMA_ARG_SPEC_TYPE')}"):
        return notice("unreal_acceptance.remembered", method=method[0])
    if is_synthetic and any(trace.ignored_eos_at is not None for trace in traces):
        return notice("unreal_acceptance.past_eos")
    if run.experiment.options.get("ignore_eos") and any(map(_may_have_passed_eos, traces)):
        return notice("unreal_acceptance.past_eos")
    return None


def _may_have_passed_eos(trace: Trace) -> bool:
    """Whether an answer may have run past its end. With llama-server, which never chooses EOS, that is unknown."""
    return trace.ignored_eos_at is not None or trace.known_tokens is not None
