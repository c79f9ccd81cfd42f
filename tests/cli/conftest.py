import pytest
from typer.testing import CliRunner

from tokenpace.cli.app import app


@pytest.fixture
def typed():
    """Runs a command line in this process, for tests that do not depend on how the program starts."""

    def run(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), prog_name="tokenpace", catch_exceptions=False)

    return run
