"""The texts of the warnings about speculative decoding, and about vLLM."""

_UNREAL = "Its acceptance, and so its speed, is not what real use would give: "
_RESERVED = "however little of it the work fills. So it is not compared with what other engines need."

SPECULATION_TEXTS = {
    "unreal_acceptance.random_prompts": _UNREAL + "the prompts are random tokens. Give real ones with --dataset.",
    "unreal_acceptance.random_weights": _UNREAL + "the weights are random. Leave out --random-weights.",
    "unreal_acceptance.past_eos": (
        _UNREAL + "answers may go on past their end, where a model repeats itself. Use --dataset, without --ignore-eos."
    ),
    "unreal_acceptance.remembered": (
        _UNREAL + "{method} remembers earlier answers, and each trial repeats the prompts. prompt_lookup does not."
    ),
    "no_effect.no_drafts": "{setting} changed nothing: no token was drafted.",
    "reserved_memory": "Its memory includes the cache that vLLM sets aside as it starts, " + _RESERVED,
    "reserved_memory.sized": "Its memory includes {mebibytes:,.0f} MiB of cache that vLLM set aside on each device, "
    + _RESERVED,
}
