"""What the user is told when the Hub says no. The Hub is a local stand-in."""

import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from helpers import cli

ANSWERS = {"gated": (403, "GatedRepo"), "unknown": (401, "RepoNotFound"), "old": (404, "RevisionNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = next((answer for name, answer in ANSWERS.items() if name in self.path), (404, "EntryNotFound"))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("model", "message"),
    [("a/gated", "is gated"), ("a/unknown", "not on the Hub"), ("a/old", "no revision"), ("a/empty", "no config.json")],
)
def test_a_model_that_cannot_be_had(model, message, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        where = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        done = cli("run", model, env=os.environ | where)
        hub.shutdown()
    assert done.returncode == 2 and message in done.stderr.splitlines()[-1]
