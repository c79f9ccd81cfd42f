"""A size that would fill the memory, or never end, is refused before a server is touched or a file is made."""

from pathlib import Path

import pytest
from scripted_server import Server

HUGE = 1_000_000_000


@pytest.mark.parametrize(
    "flags",
    [
        *([flag, HUGE] for flag in ("-p", "-g", "-c", "-n", "--shared-prefix", "--warmup", "--rounds", "--turns")),
        ["-p", f"64,1..{HUGE}"],
        ["-p", "8192k", "-c", 1024],
        ["-p", "8192k", "--turns", 100],
        ["--shared-prefix", "1k", "--prefixes", HUGE],
    ],
)
def test_a_huge_load_test_is_refused_with_its_limit(typed, flags):
    server = Server()
    try:
        done = typed("load", server.url, *flags)
    finally:
        server.stop()
    assert done.exit_code == 2 and "the limit is" in done.stderr
    assert not server.headers and not list(Path().iterdir())


@pytest.mark.parametrize("flags", [["--warmup", HUGE], ["--threads", HUGE], ["-p", 10**20], ["-p", "1e9"]])
def test_a_huge_local_run_is_refused(typed, flags):
    done = typed("tokenize", "absent", *flags)
    assert done.exit_code == 2 and flags[0].strip("-") in done.stderr and not list(Path().iterdir())
