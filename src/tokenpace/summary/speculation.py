"""Whether a variant speculates, and when its acceptance says nothing of real use."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from tokenpace.records import Notice, Run, Settings, Trace, notice

_KEYS = ("draft_model", "prompt_lookup")
_TRANSFORMERS_KEYS = ("generate.prompt_lookup_num_tokens", "generate.assistant_early_exit", "generate.use_mtp")
# llama-server's flags that name a draft model or a method, in old and new spellings, and then vLLM's.
_SERVER_FLAG = re.compile(
    r"""(?<![^\s'"])(
        (-md|-hfd|-hfrd|--model-draft|--hf-repo-draft|--spec-draft-(model|hf)|--spec-default|--fim-\S+-spec)(?![\w-])
        | --spec-type(?![\s='"]+none(?![\w,]))
        | (-sc|--speculative-config|--spec-method|--spec-model)(?![\w-])
    )""",
    re.VERBOSE,
)
_LLAMA_VARIABLE = re.compile(r"env\.LLAMA_ARG_(SPEC_TYPE|SPEC_DRAFT_MODEL|SPEC_DRAFT_HF_REPO|MODEL_DRAFT|HFD_REPO)")
# The servers' methods that draft from the answers to earlier requests.
_REMEMBERING = re.compile(r"ngram[-_]mod\b(?!-)|ngram[-_]cache|--spec[-_]default|\bsuffix\b")


def speculative_setting(settings: Settings) -> str | None:
    """The setting or flag that switches speculation on, if there is one."""
    for key, value in settings.items():
        if (key in _KEYS + _TRANSFORMERS_KEYS or _LLAMA_VARIABLE.fullmatch(key)) and value and value != "none":
            return key
    flag = _SERVER_FLAG.search(str(settings.get("server_args", "")).replace("_", "-"))
    return f"{flag[1]} in server_args" if flag else None


def speculation_notices(run: Run) -> Iterator[Notice]:
    """Warn of each speculating variant that drafted nothing, or whose acceptance was not that of real text."""
    for name, loaded in run.loaded.items():
        if setting := speculative_setting(loaded.settings):
            groups = [trial.traces for case in run.experiment.cases for trial in run.trials(name, case)]
            if any(groups) and all(trace.drafted_tokens == 0 for trace in chain(*groups)):
                yield replace(notice("no_effect.no_drafts", setting=setting), variant=name)
            if any(groups) and (unreal := _unreal_acceptance(run, loaded.settings, chain(*groups))):
                yield replace(unreal, variant=name)


def _unreal_acceptance(run: Run, settings: Settings, traces: Iterable[Trace]) -> Notice | None:
    if settings.get("random_weights"):
        return notice("unreal_acceptance.random_weights")
    if any(case.prompt_tokens for case in run.experiment.cases):
        return notice("unreal_acceptance.random_prompts")
    if method := _REMEMBERING.search(f"{settings.get('server_args')} {settings.get('env.LLAMA_ARG_SPEC_TYPE')}"):
        return notice("unreal_acceptance.remembered", method=method[0])
    if run.experiment.options.get("ignore_eos") and any(map(_may_have_passed_eos, traces)):
        return notice("unreal_acceptance.past_eos")
    return None


def _may_have_passed_eos(trace: Trace) -> bool:
    """Whether an answer may have run past its end. With llama-server, which never chooses EOS, that is unknown."""
    return trace.ignored_eos_at is not None or trace.known_tokens is not None
