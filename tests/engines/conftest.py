from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from hosted import Hosted


@pytest.fixture
def host():
    """Hosts engines in this process, and afterwards stops the servers of those that have one."""
    with ExitStack() as servers:

        def start(model, engine, **settings):
            hosted = Hosted(model, engine, **settings)
            if hasattr(hosted.engine, "client"):
                servers.callback(lambda: hosted.engine._server.stop())
            return hosted

        yield start


@pytest.fixture
def quanto_in_python(monkeypatch):
    """Stands in for quanto's C++ extension, which only unpacks bits, and takes a minute to build on first use."""

    def unpack(packed, bits):
        return torch.cat([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)])

    monkeypatch.setattr("optimum.quanto.library.extensions.cpp.ext._lib", SimpleNamespace(unpack=unpack))
