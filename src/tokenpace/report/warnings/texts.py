"""The text of each of the core's warnings, with its fields in braces. docs/formats.md lists the codes."""

from tokenpace.report.warnings.speculation import SPECULATION_TEXTS
from tokenpace.report.warnings.traffic import TRAFFIC_TEXTS

_UNCHANGED = "{setting}={value} changed nothing: "
_DEVIATION = "At {case}, {deviation}. "
_BOTH = "{variant} against {baseline}: "
_OUTPUTS = _BOTH + "{differing} of {requests} outputs differ, the earliest at {unit} {first}. "

_SETTINGS = {
    "no_effect.overridden": _UNCHANGED + "{setting} is {found}.",
    "no_effect.needs": _UNCHANGED + "it needs {needed}.",
    "no_effect.one_rank": _UNCHANGED + "there is one rank.",
    "no_effect.one_step": _UNCHANGED + "a prompt of {prompt:,} fits in one step.",
    "no_effect.greedy": _UNCHANGED + "decoding is greedy without generate.do_sample=true.",
    "no_effect.no_experts": _UNCHANGED + "this model has no experts whose implementation can be chosen.",
    "no_effect.no_kernels": _UNCHANGED + "no layer of this model has a Hub kernel for {device}.",
    "no_effect.kernels_forbidden": _UNCHANGED + "USE_HUB_KERNELS forbids them.",
    "no_effect.nothing_compiled": (
        _UNCHANGED + "transformers compiled nothing (it compiles decoding, where the model allows)."
    ),
    "no_effect.dequantized": "The MXFP4 weights were dequantized, since Triton or its kernels are missing here.",
    "no_effect.generation_config": (
        "{setup} changed the generation config ({names}), which tokenpace does not use. Use --set generate.NAME=VALUE."
    ),
    "in_caller": (
        "A model object is measured in this process: it has no peak of memory of its own, and is never restarted. "
        "Speedups allow for that. For both, give the model by name with a `setup` function."
    ),
    "no_effect.variable": "The variable {name} was ignored: {remedy}.",
    "no_effect.tokenizer_threads": "threads changed nothing: only a fast tokenizer's mode=batch uses them.",
    "no_effect.steps": (
        "--interleave steps changed nothing: the variants took turns by whole trials. Steps need them loaded together, "
        "and time for a second trial. Ranks, transformers' continuous batching, tokenizers, --rate and a server named "
        "by its URL cannot pause, and nor can speculative decoding on transformers or MLX."
    ),
    "slow_path.continuous_on_mps": "On MPS, continuous batching is slow with a torch older than 2.14.",
    "slow_path.cuda_cache": "Most CUDA builds have no attention kernel for kv_cache={kv_cache}.",
}

_PROMPTS = {
    "no_effect.template_argument": "The chat template makes no use of {name}.",
    "no_effect.template_parts": "The chat template leaves out {parts}, so the model sees less than the data set holds.",
    "rows_skipped.no_prompt": "Skipped {rows} with no prompt: {names}.",
    "rows_skipped.quality": "--quality left out {rows} too long for the baseline's context.",
    "rows_skipped.no_tokens": "Skipped {rows} with no tokens: {names}.",
    "rows_skipped.too_long": (
        "Skipped {rows} too long for the context of {context:,} with up to {generation:,} new tokens: {names}."
    ),
    "unused_columns": (
        "Not sent to the model: {names}. That is right for answers and labels; anything that the model should see "
        "belongs in the prompt's column."
    ),
    "few_requests.batch": "{count:,} prompts cannot fill a batch of {batch:,}. `--samples batch` repeats them.",
    "few_requests.concurrency": "{count:,} requests cannot keep {concurrency:,} under way: raise --requests.",
}

_SERVERS = {
    "no_effect.server_argument": (
        "The template argument {name} changed nothing: a test prompt had the same token count with it, without it and "
        "with another value. The server ignores chat_template_kwargs, as Ollama does, or its template does not use it."
    ),
    "no_effect.server_tools": (
        "The conversations' tools changed nothing: a test prompt had the same token count with a tool and without. "
        "The server ignores tools, or its template does not use them."
    ),
    "field_refused.ignore_eos": "The server refuses ignore_eos, so answers may end early.",
    "field_refused.stream_options": "The server refuses stream_options, so it may not report its token counts.",
    "field_refused.temperature": "The server refuses temperature, so decoding may not be greedy.",
    "estimated_tokens.no_tokenizer": "Prompt lengths are approximate: no tokenizer was found. See --tokenizer.",
    "estimated_tokens.unconfirmed": (
        "Prompt lengths are approximate: the server's counts do not confirm the tokenizer's. See --tokenizer."
    ),
    "estimated_tokens.no_usage": (
        "The server gave no token counts for {count:,} of {total:,} requests. Theirs come from the tokenizer or, "
        "without one (see --tokenizer), from counting chunks and words."
    ),
    "longer_prompt": "With the server's template the shortest prompt is {shortest} tokens, which was sent.",
    "prompt_length": _DEVIATION + "See --tokenizer.",
    "truncated_prompt": _DEVIATION + "Raise its context, or check --tokenizer.",
    "short_output": _DEVIATION + "It ignores ignore_eos, or its context is full.",
    "long_output": _DEVIATION + "It ignores the limit, or leaves reasoning out of it.",
    "buffered_stream": (
        "{count:,} of {total:,} answers came in one chunk or one burst. Their TTFT is the wait for the whole answer, "
        "not the model's. They have no TPOT, prefill or decode speed, and miss any TPOT limit. Switch off buffering in "
        "the server or its proxy (nginx: proxy_buffering off). If only a few are affected, the server or the client "
        "may have stalled."
    ),
    "hidden_output": (
        "{count:,} of {total:,} answers had tokens but no text, as when all go on hidden reasoning. They count in "
        "latency and throughput, but have no TTFT or TPOT, and miss any limit on those. Raise -g."
    ),
    "cached_prompt": _DEVIATION + "That flatters TTFT. Leave out --salt, or switch the server's cache off.",
    "cached_prompt.repeated": (
        "The data set's prompts were sent more than once. A server with a prefix cache answers repeats sooner, and "
        "may not report it: leave out --salt none, or use more rows."
    ),
    "cached_prompt.shared_server": "Variants sent the same rows to one server, whose cache may favour the later.",
    "requests_failed": "Some requests failed, and are in no figure ({causes}).",
    "client_saturated": (
        "In {late} of {trials} trials the client fell behind, so the server may be faster than shown: at {case} it "
        "stamped tokens {mean_ms:.1f} ms late on average and {p99_ms:.0f} ms at p99, and used {client_cores:.0%} of a "
        "core. Spread the load over more processes with --clients, and give each a core of its own."
    ),
    "client_saturated.crowded": (
        "In {late} of {trials} trials, as at {case}, the clients filled a machine's cores. If the server is on that "
        "machine they slowed it, and it is faster than shown. Give each client a core that the server does not use."
    ),
}

_MACHINE = {
    "busy_machine": (
        "Other processes were keeping {busy:.1f} of {cores} cores busy. On a CPU, threads that share a core can be "
        "many times slower: stop the others, or use no more than {free} (--threads, where the engine has it)."
    ),
    "shared_gpu": "Other processes are using GPU {gpus}: stop them, or pick another with CUDA_VISIBLE_DEVICES.",
    "cpu_quota": (
        "A CPU quota allows {quota:g} of the {cores} cores here, so more threads than that stall in bursts: "
        "pass --threads {whole}, or lift the quota."
    ),
    "on_battery": "This machine is on battery power, which lowers its clock speeds: plug it in.",
    "emulated_dtype": "This CPU only emulates {dtype} arithmetic, so prefill is likely faster in float32.",
    "no_limits": "The limits of {device} could not be measured: {error}",
    "disturbed_limits": (
        "The machine was busy while its limits were measured, so they may be low and their use too high."
    ),
}

_CLUSTER = {
    "unused_device.unlike": "Not used: {names}. A run keeps to one kind of hardware, and the cluster has most of this.",
    "unused_device.shared": "Not used: {names}. Another node on the same host has the same cores or GPU.",
    "unused_device.busy": "Not used: {names}. Ray had given all or part of each to another job.",
    "unused_device.unusable_gpu": (
        "This ran on the CPU: the driver lists {gpus}, which torch {torch} cannot use. Install a build of torch that "
        "suits the driver, or pass --device cpu."
    ),
    "moved_case": (
        "The trials of {where} began on {before}, and went on with {now}, which is of the same kind. Its figures mix "
        "the two."
    ),
    "unused_device.failed": "{device} was given up: {error}.",
}

_UNMEASURED = _BOTH + "the intervals leave out how much identical processes differ in speed, which was not measured. "
_COMPARISONS = {
    "alternating": (
        "The variants do not fit in memory together, so each was loaded alone, in alternating rounds. "
        "Intervals are wider that way; more --rounds narrow them."
    ),
    "steps_disagree": (
        _BOTH + "at {case}, taking turns by steps gave {steps:.3f}x for {metric}, and whole trials {trials:.3f}x. "
        "Pausing changes the speed of one of them, so the verdicts are those of whole trials."
    ),
    "process_variation.few_rounds": _UNMEASURED + "Measuring it takes 4 rounds: raise --max-time, -n or --rounds.",
    "process_variation.fork_servers": _UNMEASURED + "--cold-starts measures it.",
    "process_variation.objects": _UNMEASURED + "Only models that are given by name can be restarted to measure it.",
    "phases_differ": (
        _BOTH + "one prefills some requests while it decodes others. So their prefill and decode speeds mean "
        "different things. Only their overall speed is compared."
    ),
    "work_differs": _BOTH + "their prompts were not the same tokens, so the work differs. Outputs are not compared.",
    "outputs_differ.too_few": _OUTPUTS + "That is too little to tell rounding from a fault.",
    "outputs_differ.fault": (
        _OUTPUTS + "They differ at once, which rounding does not explain: this is another model, or a broken one. "
        "Read its output before you trust its speed."
    ),
    "outputs_differ.suspect": (_OUTPUTS + "They differ sooner than rounding usually makes them: check their quality."),
    "outputs_differ.rounding": _OUTPUTS + "They differ only now and then, as rounding drift does at a near tie.",
    "outputs_differ.scored": _OUTPUTS + "Its KL says how much that matters.",
    "scored_otherwise": "Its quality score does not cover {gap}.",
    "outputs_differ.ids": (
        _BOTH + "the same text gave different ids. Where their number differs too, MB a second is compared."
    ),
    "environment_differs": "From {old} to {new}: {changes}. Any of these may be what moved the figures.",
    "unmatched_rows": "Only {owner} has: {names}.",
}

_RUN = {
    "single_trial.asked": "{rows_have} one whole trial, and so no interval for a row's own speeds. Raise -n.",
    "single_trial.stopped": "{rows_have} one whole trial so far, and so no interval for a row's own speeds.",
    "single_trial.no_time": (
        "{rows_have} one whole trial, and so no interval for a row's own speeds. There was time for only one: raise "
        "--max-time, or set -n."
    ),
    "noisy": "{rows_have} an interval wider than ±{limit}; the widest is of {metric} at {where}. {cause}",
    "incomplete": "The run stopped early, with {begun} of {planned} rows begun. Repeat it with --resume.",
    "left_out": "Left out {name}: {reason}",
    "incomplete.search": "The search stopped early. Repeat the command with --resume.",
    "incomplete.restart": "A worker could not be restarted: {error}",
    "unsaved": "{error}. Make room, then pass --resume.",
    "torn_line": "The last line of {path} was cut short, and is left out.",
}

TEXTS = _SETTINGS | _PROMPTS | _SERVERS | _MACHINE | _CLUSTER | _COMPARISONS | _RUN
TEXTS |= TRAFFIC_TEXTS | SPECULATION_TEXTS

NOISE_CAUSES = {
    "few_trials": "{amount} trials are few: {more}.",
    "few_requests": "It rests on {amount:,} requests: {more}.",
    "other_processes": "Other processes kept {amount:.1f} cores busy: stop them, or leave them room with --threads.",
    "server_or_others": "Other processes, which may be the server, kept {amount:.1f} cores busy: {more}.",
    "hypervisor": "The hypervisor took {amount:.2f} cores away: use a dedicated machine, or {more}.",
    "drift": (
        "It drifted by {amount:+.0%} during the case, as with heat, a cold start or a shared host: "
        "try --delay or more --warmup."
    ),
    "short_trials": "Trials are so short that the scheduler's jitter shows: use a larger case, or {more}.",
    "all_cores": "The engine used all its cores, so even brief work by anything else, or a shared host, shows: {more}.",
    "unknown": "No cause shows on the cores that it used, so it may be a shared host or a changing clock: {more}.",
}
