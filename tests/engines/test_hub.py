"""Starting from the Hub, from its cache, and with a Hub that says no or says nothing. The Hub is a local stand-in."""

import json
import os
import shutil
import socket
import sys
import time
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from subprocess import run
from threading import Thread

import pytest
from helpers import cli

REFUSALS = {"unknown": (401, "RepoNotFound"), "old": (404, "RevisionNotFound"), "gated/resolve": (403, "GatedRepo")}
SMALL = ["-p", "8", "-b", "1", "-n", "1"]
COMMANDS = {"run": ["run", "a/tiny", "-g", "2", *SMALL], "tokenize": ["tokenize", "a/tiny", *SMALL]}
COUNT_TOKENS = (
    "from tokenpace.engines.server.vocabulary import find_counter; print(find_counter(None, 'a/tiny')('the'))"
)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        time.sleep(hub.delay)
        files = {} if "empty" in path else hub.files
        if refusal := next((answer for name, answer in REFUSALS.items() if name in path), None):
            self.answer(refusal[0], b"", {"X-Error-Code": refusal[1]})
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(b), "oid": sha1(b).hexdigest()} for n, b in files.items()]
            self.answer(200, json.dumps(tree).encode(), {})
        elif path.startswith("/api/models/"):
            info = {"id": "a/tiny", "sha": hub.commit, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(info).encode(), {})
        elif (body := files.get(path.split("/", 5)[-1])) is not None:
            self.answer(200, body, {"ETag": sha1(body).hexdigest(), "X-Repo-Commit": hub.commit})
        else:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def variables(port, home):
    where = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
    return os.environ | where | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}


def python(code, env):
    return run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=100)


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def serve(server, folder):
    server.files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    server.files |= {"pytorch_model.bin": b"unused", "original/tokenizer.model": b"unused"}
    server.commit, server.delay, server.requests = "a" * 40, 0, []


@pytest.fixture
def hub(server, tiny, tmp_path):
    serve(server, tiny())
    server.env = variables(server.server_port, tmp_path)
    return server


@pytest.fixture(scope="module")
def warm_home(server, tiny, tmp_path_factory):
    serve(server, tiny())
    home = tmp_path_factory.mktemp("home")
    done = cli(*COMMANDS["run"], env=variables(server.server_port, home), cwd=home)
    assert done.returncode == 0, done.stderr
    return home


@pytest.fixture(params=["refuses", "hangs"])
def dead_port(request):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if request.param == "hangs":
            dead.listen(16)
        yield dead.getsockname()[1]


@pytest.mark.parametrize(
    ("model", "message"),
    [("a/gated", "is gated"), ("a/unknown", "not on the Hub"), ("a/old", "no revision"), ("a/empty", "no config.json")],
)
def test_a_model_that_cannot_be_had(hub, model, message):
    done = cli("run", model, env=hub.env)
    assert done.returncode == 2 and message in done.stderr.splitlines()[-1]


def test_only_the_files_in_use_are_downloaded(warm_home, tiny):
    (snapshot,) = warm_home.glob("hub/*/snapshots/*")
    assert {file.name for file in snapshot.iterdir()} == {file.name for file in Path(tiny()).iterdir()}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_cached_model_costs_each_worker_one_request(warm_home, hub, command):
    done = cli(*COMMANDS[command], "--json", env=variables(hub.server_port, warm_home))
    assert done.returncode == 0
    assert hub.requests == ["/api/models/a/tiny"] * len(json.loads(done.stdout)["variants"])


@pytest.mark.parametrize("command", [*COMMANDS, "fit"])
def test_a_cached_model_starts_without_the_hub(warm_home, dead_port, command):
    # A library that still waited for the Hub would outlast the worker's timeout.
    env = variables(dead_port, warm_home) | {"HF_HUB_ETAG_TIMEOUT": "9999"}
    done = cli(*([*COMMANDS[command], "--timeout", "90"] if command in COMMANDS else ["fit", "a/tiny"]), env=env)
    assert done.returncode == 0, done.stderr


def test_a_load_test_finds_its_cached_tokenizer_without_the_hub(warm_home, dead_port):
    assert python(COUNT_TOKENS, variables(dead_port, warm_home) | {"HF_HUB_ETAG_TIMEOUT": "9999"}).stdout == "1\n"


def test_an_uncached_model_is_an_error_without_the_hub(dead_port, tmp_path):
    done = cli("run", "a/tiny", env=variables(dead_port, tmp_path))
    assert done.returncode == 2 and "could not be fetched from the Hub" in done.stderr.splitlines()[-1]


def test_a_cache_without_the_weights_blames_the_hub_and_not_the_model(warm_home, tmp_path):
    home = shutil.copytree(warm_home, tmp_path / "home", symlinks=True)
    next(home.glob("hub/*/snapshots/*/model.safetensors")).unlink()
    done = cli(*COMMANDS["run"], env=variables(0, home) | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 2 and "a/tiny: not a folder, not cached in full" in done.stderr


def test_a_slow_hub_is_waited_for_when_the_cache_lacks_a_file(hub):
    fetch = "from tokenpace.engines import hub; print(hub.fetch('a/tiny', 'config.json'))"
    assert python(fetch, hub.env).returncode == 0
    hub.delay = 2.2
    assert python(COUNT_TOKENS, hub.env).stdout == "1\n"


def test_a_new_commit_replaces_the_cached_one(hub):
    read = "from tokenpace.engines import hub; print(hub.fetch('a/tiny', 'config.json').read_text())"
    assert "llama" in python(read, hub.env).stdout
    hub.commit, hub.files["config.json"] = "b" * 40, b"new"
    assert python(read, hub.env).stdout == "new\n"


def test_sharded_weights_and_a_models_own_code_load_from_the_snapshot(hub, tiny):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained("split", max_shard_size="300KB")
    serve(hub, "split")
    config = json.loads(hub.files["config.json"]) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    hub.files["config.json"] = json.dumps(config).encode()
    hub.files["own.py"] = b"from .base import Base\nclass Own(Base): pass\nopen('ran', 'w')"
    hub.files["base.py"] = b"from transformers import LlamaForCausalLM as Base"
    done = cli(*COMMANDS["run"], "--trust-remote-code", env=hub.env)
    assert done.returncode == 0 and Path("ran").exists(), done.stderr


def test_errors_name_the_model_and_not_its_snapshot(hub):
    hub.files["config.json"] = b'{"model_type": "t5"}'
    assert "error: a/tiny is an encoder-decoder" in cli("run", "a/tiny", env=hub.env).stderr
