"""`tokenpace load` against a server with known timings, each on a core of its own (Linux).

Target: at 256 streams, TTFT within 1 ms of the server's record. With --peers, AIPerf and guidellm are
installed into environments of their own and measured the same way.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen

import psutil

import tokenpace

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, GENERATION, WAVES = 128, 200, 5
PEERS = {"aiperf": ["aiperf==0.13.*"], "guidellm": ["guidellm==0.8.*", "torch==2.13.0"]}
TOOLS = Path(__file__).parents[1] / ".tools"


def on_core(core: int, command: list, **options: object) -> psutil.Popen:
    return psutil.Popen(list(map(str, command)), preexec_fn=lambda: os.sched_setaffinity(0, {core}), **options)


@contextmanager
def timed_server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = on_core(0, [sys.executable, Path(__file__).with_name("timed_server.py"), port])
    try:
        time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def run_client(command: list, folder: Path) -> int:
    """Returns the peak of its processes' resident memory, summed."""
    log = (folder / "log").open("w")
    client, peak = on_core(1, command, cwd=folder, stdout=log, stderr=log), 0
    for _ in range(900):
        with suppress(psutil.TimeoutExpired):
            if client.wait(1):
                raise SystemExit(f"{command[0]} failed: {(folder / 'log').read_text()[-2000:]}")
            return peak
        with suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in (client, *client.children(recursive=True))))
    client.kill()
    raise SystemExit(f"{command[0]} did not finish")


def ours(url: str, streams: int, requests: int, folder: Path) -> dict:
    sizes = ["-p", PROMPT, "-g", GENERATION, "-c", streams, "--requests", requests, "-n", 1, "--warmup", 0]
    command = [sys.executable, "-m", "tokenpace", "load", url, "--tokenizer", TOKENIZER, *sizes, "-o", "run.jsonl"]
    memory = run_client(command, folder)
    summary = tokenpace.read(folder / "run.jsonl")
    note = f"file {summary.path.stat().st_size / 1e6:.0f} MB"
    note += ", client_saturated" * any(warning["code"] == "client_saturated" for warning in summary.warnings)
    return {name: one["value"] for name, one in summary.rows[0]["metrics"].items()} | {"memory": memory, "note": note}


def installed(package: str) -> Path:
    program = TOOLS / package / "bin" / package
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", TOOLS / package], check=True)
        subprocess.run([TOOLS / package / "bin/pip", "install", "--quiet", *PEERS[package]], check=True)
    return program


def aiperf(url: str, streams: int, requests: int, folder: Path) -> dict:
    command = [installed("aiperf"), "profile", "--model", "timed", "--url", url, "--tokenizer", TOKENIZER]
    command += ["--endpoint-type", "chat", "--streaming", "--isl", PROMPT, "--osl", GENERATION]
    command += ["--concurrency", streams, "--request-count", requests, "--use-server-token-count"]
    command += ["--no-gpu-telemetry", "--no-server-metrics", "--ui-type", "none", "--artifact-dir", folder]
    memory = run_client(command, folder)
    report = json.loads(next(folder.rglob("profile_export_aiperf.json")).read_text())
    latencies = {"ttft_ms": report["time_to_first_token"]["p50"], "tpot_ms": report["inter_token_latency"]["p50"]}
    return latencies | {"output_tps": report["output_token_throughput"]["avg"], "memory": memory}


def guidellm(url: str, streams: int, requests: int, folder: Path) -> dict:
    options = {
        "backend": f"openai_http,target={url},model=timed",
        "profile": f"concurrent,streams={streams}",
        "constraint": f"max_requests,count={requests}",
        "tokenizer": f"huggingface_auto,model={TOKENIZER}",
        "data": f"synthetic_text,prompt_tokens={PROMPT},output_tokens={GENERATION}",
        "output": "json,path=report.json",
    }
    flags = [f"--{name}=kind={value}" for name, value in options.items()]
    memory = run_client([installed("guidellm"), "run", "--disable-console", *flags], folder)
    metrics = json.loads((folder / "report.json").read_text())["benchmarks"][0]["metrics"]
    names = {"ttft_ms": "time_to_first_token_ms", "tpot_ms": "inter_token_latency_ms"}
    latencies = {ours: metrics[theirs]["successful"]["median"] for ours, theirs in names.items()}
    return latencies | {"output_tps": metrics["output_tokens_per_second"]["successful"]["mean"], "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[256])
    parser.add_argument("--waves", type=int, default=WAVES, help="requests a stream")
    parser.add_argument("--peers", action="store_true")
    arguments = parser.parse_args()
    for streams in arguments.streams:
        for client in (ours, aiperf, guidellm) if arguments.peers else (ours,):
            with timed_server() as url, TemporaryDirectory() as folder:
                found = client(url, streams, streams * arguments.waves, Path(folder))
                truth = json.load(urlopen(f"{url}/record"))
            print(
                f"{streams} streams, {client.__name__}:",
                f"TTFT {found['ttft_ms']:.1f} ms (server {truth['ttft_ms']:.1f}),",
                f"TPOT {found['tpot_ms']:.3f} ms ({truth['tpot_ms']:.3f}), {found['output_tps']:,.0f} tok/s,",
                f"{found['memory'] / 1e6:.0f} MB",
                found.get("note", ""),
                flush=True,
            )


if __name__ == "__main__":
    main()
