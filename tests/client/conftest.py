import pytest
from scripted_server import Server


@pytest.fixture
def serve():
    servers = []
    yield lambda *arguments, **options: servers.append(Server(*arguments, **options)) or servers[-1]
    for server in servers:
        server.stop()
