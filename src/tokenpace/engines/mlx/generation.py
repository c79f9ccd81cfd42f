"""Runs a job's requests through mlx-lm's own loops, which yield a token once it has reached the host."""

from collections import deque
from collections.abc import Set
from contextlib import closing
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step, generation_stream, wired_limit

from tokenpace.engines import Progress
from tokenpace.records import Job


@dataclass
class Stream:
    """One request's tokens, and the times at which they arrived."""

    sent: float
    ticks: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)


def one_by_one(model: Any, job: Job, stops: Set[int], options: dict[str, Any], progress: Progress) -> list[Stream]:
    """Run the requests one after another."""
    streams: list[Stream] = []
    with wired_limit(model, [generation_stream]):
        for request in job.requests:
            if streams:
                progress(f"request {len(streams) + 1} of {len(job.requests)}")
            prompt = mx.array(request.prompt)
            streams.append(stream := Stream(perf_counter()))
            with closing(generate_step(prompt, model, max_tokens=request.max_tokens, **options)) as steps:
                for token, _ in steps:
                    stream.ticks.append(perf_counter())
                    stream.tokens.append(token)
                    if token in stops:
                        break
            # mlx-lm always queues one more step, which must not count towards the next request.
            mx.synchronize(generation_stream)
    return streams


def batched(model: Any, job: Job, stops: Set[int], options: dict[str, Any], progress: Progress) -> list[Stream]:
    """Run a batch of requests at once, starting a request whenever another ends."""
    size, waiting = job.case.batch_size or 1, deque(job.requests)
    # The generator's default sizes would stagger and cap the batch.
    sizes = {"completion_batch_size": size, "prefill_batch_size": size}
    streams: dict[int, Stream] = {}
    finished = 0
    with closing(BatchGenerator(model, stop_tokens=[[token] for token in stops], **sizes, **options)) as generator:
        while finished < len(job.requests):
            free_slots = size - (len(streams) - finished)
            entering = [waiting.popleft() for _ in range(min(len(waiting), free_slots))]
            if entering:
                if finished:
                    progress(f"request {finished} of {len(job.requests)}")
                sent = perf_counter()
                names = generator.insert([one.prompt for one in entering], [one.max_tokens for one in entering])
                streams |= {name: Stream(sent) for name in names}
            responses, now = generator.next_generated(), perf_counter()
            for response in responses:
                streams[response.uid].ticks.append(now)
                streams[response.uid].tokens.append(response.token)
                if response.finish_reason is not None:
                    finished += 1
    mx.synchronize(generation_stream)
    return list(streams.values())
