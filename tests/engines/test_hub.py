"""Starting from the Hub, from its cache, and with a Hub that says no or says nothing. The Hub is a local stand-in."""

import json
import os
import socket
import time
from functools import cache, partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from helpers import cli
from hosted import Hosted
from huggingface_hub import HfApi, constants, hf_hub_url, snapshot_download

from tokenpace import InputError
from tokenpace.engines import hub as hub_client
from tokenpace.engines.server.vocabulary import find_counter
from tokenpace.engines.transformers.outline import outline

REFUSALS = {"unknown": (401, "RepoNotFound"), "old": (404, "RevisionNotFound"), "gated/resolve": (403, "GatedRepo")}
SMALL = ["-p", "8", "-b", "1", "-n", "1", "--timeout", "90"]
COMMANDS = {"run": ["-g", "2", *SMALL], "tokenize": ["--set", "mode=batch", *SMALL], "fit": []}
# What each command's worker does with a model.
STARTS = {
    "run": lambda: Hosted("a/tiny").run()[0].generated_tokens == 6,
    "tokenize": lambda: Hosted("a/tiny", "tokenizer").loaded,
    "fit": lambda: outline({"model": "a/tiny", "device": "cpu"}).weights_bytes,
    "load": lambda: find_counter(None, "a/tiny")("the") == 1,
}
ONE_REQUEST = ["/api/models/a/tiny"]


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


def serve(server, folder):
    server.files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    server.files |= {"pytorch_model.bin": b"unused", "original/tokenizer.model": b"unused"}
    server.commit, server.delay, server.requests = "a" * 40, 0, []


def variables(port):
    """Gives a command the Hub at this port, and the cache that `connect` uses."""
    home = Path.cwd()
    where = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub")}
    return os.environ | where | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}


@pytest.fixture
def connect(monkeypatch, tmp_path):
    """Points this process at the Hub on a port, and makes it forget earlier answers as a new worker would."""
    own = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}

    def to(port):
        endpoint = f"http://127.0.0.1:{port}"
        # Files are fetched by a template of their own, which huggingface_hub fills in as it is imported.
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for name, value in (own | {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": files}).items():
            monkeypatch.setattr(constants, name, value)
        assert hf_hub_url("a/tiny", "config.json").startswith(endpoint), "downloads would reach the real Hub"
        monkeypatch.setattr(hub_client, "model_info", HfApi(endpoint).model_info)
        monkeypatch.setattr(hub_client, "snapshot_download", partial(snapshot_download, endpoint=endpoint))
        monkeypatch.setattr(hub_client, "_shared_repository", cache(hub_client.Repository))

    return to


@pytest.fixture
def hub(tiny, connect):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        serve(server, tiny())
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        connect(server.server_port)
        yield server
        server.shutdown()


@pytest.fixture
def snapshot(hub, connect, tmp_path):
    """Gives the model's folder in the cache, after a first start has downloaded it."""
    Hosted("a/tiny")
    connect(hub.server_port)
    hub.requests.clear()
    (folder,) = tmp_path.glob("hub/*/snapshots/*")
    return folder


@pytest.fixture(params=["refuses", "hangs"])
def dead_port(request):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if request.param == "hangs":
            dead.listen(16)
        yield dead.getsockname()[1]


@pytest.fixture
def cut_off(connect, dead_port, monkeypatch):
    """Gives a function that takes the Hub away, and shortens the waits for it."""

    def cut():
        connect(dead_port)
        monkeypatch.setattr(hub_client, "_CACHED_SECONDS", 0.1)
        monkeypatch.setattr(hub_client, "_UNCACHED_SECONDS", 0.3)

    return cut


@pytest.mark.parametrize(
    ("model", "message"),
    [("a/gated", "is gated"), ("a/unknown", "not on the Hub"), ("a/old", "no revision"), ("a/empty", "no config.json")],
)
def test_a_model_that_cannot_be_had(hub, model, message):
    with pytest.raises(InputError, match=message):
        Hosted(model)


def test_the_command_ends_with_the_hubs_refusal(hub):
    done = cli("run", "a/gated", env=variables(hub.server_port))
    assert done.returncode == 2 and "is gated" in done.stderr.splitlines()[-1]


def test_only_the_files_in_use_are_downloaded(snapshot, tiny):
    assert {file.name for file in snapshot.iterdir()} == {file.name for file in Path(tiny()).iterdir()}


@pytest.mark.parametrize("command", STARTS)
def test_a_cached_model_costs_one_request(snapshot, hub, command):
    assert STARTS[command]() and hub.requests == ONE_REQUEST


@pytest.mark.parametrize("command", STARTS)
def test_a_cached_model_starts_without_the_hub(snapshot, cut_off, command):
    cut_off()
    assert STARTS[command]()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_asks_a_silent_hub_once_and_goes_on(snapshot, hub, command):
    # A library that still waited for the Hub would outlast the worker's timeout.
    hub.delay, env = 9999, variables(hub.server_port) | {"HF_HUB_ETAG_TIMEOUT": "9999"}
    done = cli(command, "a/tiny", *COMMANDS[command], env=env)
    assert done.returncode == 0 and hub.requests == ONE_REQUEST, done.stderr


def test_an_uncached_model_is_an_error_without_the_hub(cut_off):
    cut_off()
    with pytest.raises(InputError, match="could not be fetched from the Hub"):
        Hosted("a/tiny")


def test_a_cache_without_the_weights_blames_the_hub_and_not_the_model(snapshot, monkeypatch):
    (snapshot / "model.safetensors").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="a/tiny: not a folder, not cached in full"):
        Hosted("a/tiny")


def test_a_slow_hub_is_waited_for_when_the_cache_lacks_a_file(hub, connect, monkeypatch):
    assert hub_client.fetch("a/tiny", "config.json")
    connect(hub.server_port)
    monkeypatch.setattr(hub_client, "_CACHED_SECONDS", 0.05)
    hub.delay = 0.2
    assert STARTS["load"]()


def test_a_new_commit_replaces_the_cached_one(hub, connect):
    assert "llama" in hub_client.fetch("a/tiny", "config.json").read_text()
    hub.commit, hub.files["config.json"] = "b" * 40, b"new"
    connect(hub.server_port)
    assert hub_client.fetch("a/tiny", "config.json").read_text() == "new"


def test_sharded_weights_and_a_models_own_code_load_from_the_snapshot(hub, tiny):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained("split", max_shard_size="300KB")
    serve(hub, "split")
    config = json.loads(hub.files["config.json"]) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    hub.files["config.json"] = json.dumps(config).encode()
    hub.files["own.py"] = b"from .base import Base\nclass Own(Base): pass\nopen('ran', 'w')"
    hub.files["base.py"] = b"from transformers import LlamaForCausalLM as Base"
    assert Hosted("a/tiny", trust_remote_code=True).run()[0].generated_tokens == 6 and Path("ran").exists()


def test_errors_name_the_model_and_not_its_snapshot(hub):
    hub.files["config.json"] = b'{"model_type": "t5"}'
    with pytest.raises(InputError, match=r"^a/tiny is an encoder-decoder"):
        Hosted("a/tiny")
