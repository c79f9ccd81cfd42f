"""What the load client costs, and whether several agree with one. The server has one core and the clients another.

cpu    the client's CPU time for a token is within 1.5x of a bare asyncio reader's, at 256 streams
agree  1, 2 and 4 clients and two Ray nodes give the same figures within 2%. It needs root, and the extra `ray`
merge  ten million tokens from four clients are merged in under 1 GB
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from load import GENERATION, PROMPT, on_core, timed_server

import tokenpace

HERE = Path(__file__).resolve().parent
FIGURES = ("ttft_ms", "tpot_ms", "latency_ms", "steady_tps", "output_tps")


def verdict(is_met: bool) -> str:
    return "met" if is_met else "NOT MET"


def load_command(url: str, streams: int, waves: int, output: Path, *more: object) -> list:
    sizes = ["-p", PROMPT, "-g", GENERATION, "-c", streams, "--requests", streams * waves, "-n", 1, "--warmup", 0]
    return [sys.executable, "-m", "tokenpace", "load", url, *sizes, "-o", output, *more]


def measured(command: list, output: Path) -> dict:
    """Run a load test on the clients' core, and return its row."""
    if on_core(1, command, stdout=subprocess.DEVNULL).wait(300):
        raise SystemExit("the load test failed")
    summary = tokenpace.read(output)
    return summary.rows[0] | {"warnings": [warning["code"] for warning in summary.warnings]}


def cpu() -> None:
    streams = 256
    costs: dict[str, list] = {"bare": [], "ours": []}
    with timed_server() as url:
        for reader in ("bare", "ours", "ours", "bare", "bare", "ours"):
            command = [sys.executable, HERE / "readers.py", reader, url, streams, 3 * streams]
            found = json.loads(on_core(1, command, stdout=subprocess.PIPE).communicate()[0])
            assert found["tokens"] == 3 * streams * GENERATION
            costs[reader].append([1e6 * found[part] / found["tokens"] for part in ("trial_s", "after_s")])
    totals = {reader: median(map(sum, runs)) for reader, runs in costs.items()}
    for reader, runs in costs.items():
        during, after = map(median, zip(*runs, strict=True))
        print(f"{streams} streams, {reader}: {during:.1f} us a token in the trial and {after:.1f} after it")
    ratio = totals["ours"] / totals["bare"]
    print(f"{streams} streams: {ratio:.2f}x the bare reader in all: {verdict(ratio <= 1.5)}", flush=True)


def agree() -> None:
    sys.path.append(str(HERE.parent / "tests"))
    from ray_cluster import ADDRESS, HEAD, two_nodes

    ways = {f"--clients {count}": ["--clients", count] for count in (1, 2, 4)}
    ways["two Ray nodes"] = ["--clients", 2, "--ray", ADDRESS]
    psutil.Process().cpu_affinity([1])  # Ray's processes inherit it.
    with two_nodes() as cluster:
        # The server ends with its host.
        on_core(0, cluster.command(HEAD, sys.executable, HERE / "timed_server.py", 8000, HEAD))
        first = None
        for number, (name, flags) in enumerate(ways.items()):
            output = cluster.folder / f"{number}.jsonl"
            row = measured(cluster.command(HEAD, *load_command(f"{HEAD}:8000", 64, 5, output, *flags)), output)
            values = [row["metrics"][figure]["value"] for figure in FIGURES]
            first = first or values
            apart = max(abs(one / other - 1) for one, other in zip(values, first, strict=True))
            shown = ", ".join(f"{figure} {value:,.3f}" for figure, value in zip(FIGURES, values, strict=True))
            clocks = f", clocks within {row['clock_error_ms']:.1f} ms" if "clock_error_ms" in row else ""
            print(f"{name}: {shown}{clocks}; {apart:.2%} from the first: {verdict(apart <= 0.02)}", flush=True)


def merge() -> None:
    with timed_server() as url, TemporaryDirectory() as folder:
        command = load_command(url, 1024, 49, output := Path(folder, "run.jsonl"), "--clients", 4, "--json")
        with Path(folder, "summary.json").open("w") as summary:
            parent = on_core(1, command, stdout=summary)
        peak = parents_peak = 0
        cpu_s: list[float] = []  # the parent's, for as long as it had clients
        while parent.poll() is None:
            with suppress(psutil.Error):
                sizes = [one.memory_info().rss for one in (parent, *parent.children(recursive=True))]
                peak, parents_peak = max(peak, sum(sizes)), max(parents_peak, sizes[0])
                cpu_s += [sum(parent.cpu_times()[:2])] if len(parent.children()) > 4 else []
            time.sleep(0.25)
        (row,), size = json.loads(Path(folder, "summary.json").read_text())["rows"], output.stat().st_size
    tokens = row["counts"]["generated_tokens"]
    print(f"{tokens:,} tokens at {row['metrics']['steady_tps']['value']:,.0f} a second")
    print(f"merging and saving: {1e6 * (cpu_s[-1] - cpu_s[0]) / tokens:.2f} us and {size / tokens:.1f} bytes a token")
    print(f"{peak / 1e6:.0f} MB in all processes, {parents_peak / 1e6:.0f} in the parent: {verdict(peak < 1e9)}")


if __name__ == "__main__":
    checks = {check.__name__: check for check in (cpu, agree, merge)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    checks[parser.parse_args().check]()
