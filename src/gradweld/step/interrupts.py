"""Making Ctrl-C wait for the last write."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# `signal.signal` spends ten times as long on converting the handler to an enum as on the call.
_handle = _signal.signal


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Python's handlers of SIGINT and SIGTERM, which may raise or save a checkpoint."""
    held: list[tuple[Any, ...]] = []
    handlers = {}
    # Handlers run in the main thread only.
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if callable(_signal.getsignal(number)):
                handlers[number] = _handle(number, lambda *args: held.append(args))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            _handle(number, handler)
        for number, frame in held:
            handlers[number](number, frame)
