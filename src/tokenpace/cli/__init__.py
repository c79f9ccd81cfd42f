"""The command line: thin commands over the API."""

import signal
import sys


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled job still prints its figures
    try:
        from tokenpace.cli.app import app

        app(prog_name="tokenpace")
    except KeyboardInterrupt:
        sys.exit(130)
