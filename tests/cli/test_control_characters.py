"""Text from a server, a file or a setting cannot steer a terminal, or break a line or a cell."""

import csv
from io import StringIO

from aiohttp import web
from scripted_server import Server, ordinary

HOSTILE = "a\x1b[2J\x1b]0;b\x07\r\x08\x9b31m\x7f\N{RIGHT-TO-LEFT OVERRIDE}\N{LINE SEPARATOR}z"


def assert_inert(text):
    assert "".join(text.replace("\r\n", "\n").split("\n")).isprintable()


def test_no_format_and_no_message_passes_a_control_character_on(typed):
    failure = {"error": {"message": f"{HOSTILE}\0"}}
    server = Server(lambda body: web.json_response(failure, status=500) if body["max_tokens"] == 3 else ordinary(body))
    server.models = [HOSTILE]
    results = f"{HOSTILE}.jsonl"
    options = ["-p", 20, "-g", "2,3", "-n", 2, "--requests", 2, "--label", HOSTILE, "-o", results, "--details"]
    variants = ["--variant", f"'name={HOSTILE}'", "--variant", f"'body.{HOSTILE}={HOSTILE}'"]
    try:
        done = typed("load", server.url, *options, *variants, "--slo", "ttft=9s")
    finally:
        server.stop()
    assert done.exit_code == 1 and "\\x1b[2J" in done.stdout
    assert_inert(done.stdout + done.stderr)

    other = results.replace(".jsonl", "2.jsonl")
    with open(other, "w") as copy, open(results) as original:  # noqa: PTH123
        copy.write(original.read())
    for command in (["report", results], ["report", results, other], ["compare", results, other], ["history", "."]):
        for format in ("table", "markdown", "json", "html", *["csv"] * (command[0] != "history")):
            done = typed(*command, "--format", format, "--details")
            assert done.stdout
            assert_inert(done.stdout + done.stderr)
    rows = list(csv.DictReader(StringIO(typed("report", results, "--format", "csv").stdout)))
    assert len(rows) == 4 and all(row["model"].startswith("a\\x1b[2J") for row in rows)
    assert_inert(typed("report", f"absent{HOSTILE}").stderr)
