from functools import partial

from scripted_server import ordinary

from tokenpace.client import driver
from tokenpace.client.dialect import Dialect
from tokenpace.client.driver import Driver
from tokenpace.client.http import Client, api_root
from tokenpace.client.traces import to_trace
from tokenpace.records import Case, Job, Request


def test_a_traces_unread_captures_leave_the_memory_and_come_back_in_order(serve, monkeypatch):
    monkeypatch.setattr(driver, "_MOST_UNSHELVED", 0)
    client, dialect = Client(api_root(serve(partial(ordinary, ttft=0.01)).url)), Dialect("m", chat=True)
    requests = [Request("a", 1 + line % 3, line=line) for line in range(30)]
    job = Job(Case(None, speed=1), requests, due=[line / 100 for line in range(30)])
    sender = Driver(client, client.url(dialect.path), job, dialect.body, describe=lambda request: request.line)
    sender.send_all(print)
    assert len(sender.captures) == 30 > sender.captures.in_memory
    captures = list(sender.captures.take_all())
    assert [capture.request for capture in captures] == list(range(30)) and not sender.captures
    assert [to_trace(one, None)[0].generated_tokens for one in captures] == [one.max_tokens for one in requests]
