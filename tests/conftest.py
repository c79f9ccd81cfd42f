import os
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest
from hypothesis import settings

PLUGIN = str(Path(__file__).with_name("plugin"))
sys.path.append(PLUGIN)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PLUGIN, os.environ.get("PYTHONPATH")]))
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # as in a worker
os.environ["PATH"] += os.pathsep + str(Path(__file__).parents[1] / ".tools/llama/bin")  # where .ci/run puts it
os.environ["COLUMNS"] = "100"  # so that a command and the test that started it draw the same tables
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side
# A shell's background job ignores SIGINT and passes that on, and some tests interrupt the command that they start.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

HOW_TO_GET = {
    "llama-server": "micromamba create -p .tools/llama -c conda-forge llama.cpp, or any build on PATH",
    "llama-quantize": "it comes with llama-server",
    "mlx": "pip install '.[mlx]'",
    "Chromium": "apt-get install chromium",
    "the slow tests": "make test-all",
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", default=bool(os.environ.get("CI")), help="run the slow tests too")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("the slow tests: Ray clusters, launchers, compiling and long simulations")


def pytest_terminal_summary(terminalreporter):
    """Says what was skipped, in one line for each reason."""
    reasons = Counter(one.longrepr[2].removeprefix("Skipped: ") for one in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        remedies = [f" ({how})" for what, how in HOW_TO_GET.items() if what in reason]
        terminalreporter.write_line(f"Skipped {count}: {reason}{''.join(remedies)}")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def calm_machine(monkeypatch):
    """Tests run side by side, so a run in this process would otherwise warn of its neighbours."""
    monkeypatch.setattr("tokenpace.runner.backend.disturbances", SimpleNamespace(found=lambda _: []))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TOKENPACE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random model of a real architecture."""
    import tiny_models

    root = tmp_path_factory.mktemp("models")

    def folder(kind="llama"):
        if not (root / kind).exists():
            tiny_models.save(kind, root / kind)
        return str(root / kind)

    return folder


@pytest.fixture
def no_orphans():
    """Fails a test that leaves a process behind. A variable marks them, as an orphan has no parent to go by."""
    from helpers import marked_processes, wait_until

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_MARK", uuid4().hex)
        yield
        wait_until(lambda: not marked_processes(), 15)


@pytest.fixture(scope="session")
def gguf(tiny):
    """The tiny Llama as a GGUF file, where there is a llama-server to run it."""
    import tiny_gguf
    from helpers import require

    require(shutil.which("llama-server"), "llama-server")
    tiny_gguf.save(tiny(), target := f"{tiny()}.gguf")
    return target
