"""Keeps Ctrl-C and Ctrl-Z from landing in the middle of work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_HELD = (signal.SIGINT, signal.SIGTERM, signal.SIGTSTP)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold SIGINT, SIGTERM and SIGTSTP back until the end of the block.

    Masking them would not do: another thread would take the signal, and Python would still raise it in this one.
    """
    is_main = threading.current_thread() is threading.main_thread()  # No other thread is interrupted.
    handlers = {number: signal.getsignal(number) for number in _HELD if is_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    held: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda caught, _: held.append(caught))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in sorted(set(held)):
            signal.raise_signal(caught)
