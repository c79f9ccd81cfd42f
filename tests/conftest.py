import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

PLUGIN = str(Path(__file__).with_name("plugin"))
sys.path.append(PLUGIN)
os.environ["PYTHONPATH"] = PLUGIN
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # as in a worker
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
