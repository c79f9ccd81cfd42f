"""A stand-in for `python=` whose workers are forked with their libraries already imported (Linux).

A benchmark of verdicts starts 400 workers, and would spend most of its time on imports. Each still
builds its own model in its own memory.
"""

import multiprocessing
import os
import runpy
import signal
import socket
import sys
from importlib import import_module
from pathlib import Path

from tokenpace.worker import boot

STUB = """#!{python} -S
import socket, sys
with socket.socket(socket.AF_UNIX) as server:
    server.connect({address!r})
    socket.send_fds(server, [b"."], [0, 1, int(sys.argv[-1])])
"""


def fork_on_request(listener: socket.socket) -> None:
    for module in ("tokenpace.engines.transformers.engine", "transformers.models.llama.modeling_llama"):
        import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.settimeout(300)  # so that it cannot outlive a benchmark that was killed
    while True:
        with listener.accept()[0] as stub:
            stdin, output, channel = socket.recv_fds(stub, 1, 3)[1]
        if not os.fork():
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for source, target in ((stdin, 0), (output, 1), (output, 2)):
                os.dup2(source, target)
            sys.argv = [boot.__file__, str(channel)]
            runpy.run_path(boot.__file__, run_name="__main__")
            os._exit(0)
        for descriptor in (stdin, output, channel):
            os.close(descriptor)


def quick_python(folder: Path) -> Path:
    address, stub = str(folder / "socket"), folder / "python"
    listener = socket.create_server(address, family=socket.AF_UNIX)
    multiprocessing.get_context("fork").Process(target=fork_on_request, args=[listener], daemon=True).start()
    stub.write_text(STUB.format(python=sys.executable, address=address))
    stub.chmod(0o755)
    return stub
