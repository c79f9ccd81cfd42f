"""How a load test's requests are saved, with a rank whose replies are scripted."""

import os
from contextlib import suppress

import pytest

from tokenpace.records import Case, Job, Trace, Trial
from tokenpace.runner.long_trial import LongTrial
from tokenpace.worker.handle import Worker
from tokenpace.worker.protocol import Traces

CASE = Case(None, speed=1)
DONE, UNFINISHED = Trace(0, [1], 8, 1), Trace(0, [], 0, 0, "unfinished")


class ScriptedRank:
    def __init__(self, file, replies):
        self.fileno, self.replies = file.fileno, iter(replies)

    def ask(self, call):
        pass

    def receive(self):
        if (reply := next(self.replies)) is KeyboardInterrupt:
            raise reply
        return reply


def saved_parts(*replies):
    parts = []
    with open(os.devnull) as always_ready, suppress(KeyboardInterrupt):  # noqa: PTH123
        worker = Worker("a", [ScriptedRank(always_ready, [*replies, Trial("", CASE, [])])], 5, print)
        LongTrial(worker, Job(CASE, []), parts.append, None).run()
    return parts


@pytest.mark.parametrize("interruption", [[], [KeyboardInterrupt]])
def test_what_a_busy_client_sends_after_the_trial_is_saved_in_parts_too(interruption):
    parts = saved_parts(Traces([DONE] * 3, is_live=True), *interruption, *[Traces([DONE] * 256)] * 9)
    assert [len(part.traces) for part in parts] == [3, 1024, 1024, 256]
    assert [bool(part.partial) for part in parts] == [True, True, True, bool(interruption)]


def test_unfinished_requests_are_saved_only_with_some_that_finished():
    stuck = [KeyboardInterrupt, *[Traces([UNFINISHED] * 256)] * 5]
    assert not saved_parts(*stuck)
    (part,) = saved_parts(*stuck, Traces([DONE]))
    assert part.traces == [UNFINISHED] * 1280 + [DONE]
