"""The options of `tokenpace profile`, and the variants that it cannot look into."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from tokenpace.errors import InputError
from tokenpace.plan.options import CASES, METHOD, OUTPUT, PROMPTS, Flag, RunPlan
from tokenpace.plan.values import LengthList, PositiveSeconds, Samples, Size
from tokenpace.records import Settings, Variant

_SPECULATIVE = (
    *("draft_model", "prompt_lookup"),
    *("generate.prompt_lookup_num_tokens", "generate.assistant_early_exit", "generate.use_mtp"),
)


def _trace_file(value: Any) -> str:
    text: str = os.fspath(value)
    if not text.endswith((".json", ".json.gz")):
        raise ValueError("name a file that ends in .json or .json.gz")
    if not (folder := Path(text).expanduser().parent).is_dir():
        raise ValueError(f"there is no folder {folder}")
    return text


# fmt: off
class ProfilePlan(RunPlan):
    """`run`'s options, with defaults that give an answer in seconds."""

    command = "profile"

    prompt_tokens: Annotated[LengthList, Flag(
        CASES, "N,...", "Lengths of synthetic prompts, or ranges such as 256..2k; k is 1,024.", ("-p",))] = [64]  # noqa: RUF012
    generation_tokens: Annotated[LengthList, Flag(
        CASES, "N,...", "Tokens to generate, or ranges; 1 is prefill only.", ("-g", "--max-new-tokens"))] = [10]  # noqa: RUF012
    samples: Annotated[Samples, Flag(
        PROMPTS, "N|batch", "Use the first N rows, or exactly one batch.")] = "batch"
    num_trials: Annotated[Size | None, Flag(
        METHOD, "N", "Trials a case, each followed by a profiled one. Default: until --max-time.", ("-n",))] = None
    max_time: Annotated[PositiveSeconds, Flag(
        METHOD, "SECONDS", "Stop a case after this much time, once it has two trials, or three of each variant.")] = 5
    rounds: Annotated[Size | None, Flag(
        METHOD, "N", "Restart the workers so often, which lets smaller differences be told. Default: 1.")] = None
    perfetto: Annotated[str | None, BeforeValidator(_trace_file), Flag(
        OUTPUT, "FILE.json", "Save torch.profiler's trace, to open in Perfetto. Each row gets a file.")] = None
    # fmt: on

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        return {name: flag for name, flag in super().flags().items() if name != "ray"}

    def check_variant(self, variant: Variant) -> None:
        if reason := _obstacle(variant.settings):
            raise InputError(f"cannot profile {reason}. `tokenpace run` can still time it.")


def _obstacle(settings: Settings) -> str | None:
    """What keeps a variant from being profiled, and why."""
    if settings["engine"] != "transformers":
        return f"the {settings['engine']} engine: only transformers has modules and operators that torch can see"
    if settings.get("ranks", 1) > 1:
        return "a model that is sharded over ranks: a part's time would include waiting for the other ranks"
    if settings.get("batching") == "continuous":
        return "batching=continuous: its passes mix prefill with decoding"
    if settings.get("compile"):
        return "compile=true: a compiled graph has no parts that can be told apart"
    if key := next((key for key in _SPECULATIVE if settings.get(key)), None):
        return f"speculative decoding ({key}): its steps are not one pass of the model for one token"
    return None
