"""A worker's entry point. It is run as a script, by a Python that may not have tokenpace installed."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path


def import_tokenpace() -> None:
    """Import this package alone. Its site-packages on the path would shadow the chosen Python's."""
    spec = spec_from_file_location("tokenpace", Path(__file__).parents[1] / "__init__.py")
    assert spec and spec.loader
    sys.modules["tokenpace"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["tokenpace"])


if __name__ == "__main__":
    channel = int(sys.argv[1])
    os.set_inheritable(channel, False)
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    import_tokenpace()

    from tokenpace.worker.guard import start_guard

    start_guard()  # It comes before the larger imports, so that it is small and covers them too.

    from tokenpace.worker.host import serve

    serve(channel)
