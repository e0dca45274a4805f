"""Making Ctrl-C and other signals wait until a write is complete."""

import _signal  # type: ignore[import-not-found]
from itertools import compress
from typing import Any

from gradweld.interop.tensors import sharing

# These are the C functions. Their wrappers in `signal` take ten times as long, to make enums.
_handle, _handler = _signal.signal, _signal.getsignal
# Ctrl-C, time limits, and what cluster schedulers send before they take a job's machine away.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]


class uninterrupted(list[tuple[int, Any]]):
    """Holds back Python's signal handlers, which may raise or save a checkpoint.

    The list has the signals that have arrived meanwhile, each with its frame.
    """

    __slots__ = ("_handlers",)

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        try:
            for number in compress(_SIGNALS, map(callable, map(_handler, _SIGNALS))):
                self._handlers[number] = _handle(number, self._hold)
        except ValueError:
            # This is not the main thread, and handlers run only there.
            pass

    def __exit__(self, *_: object) -> None:
        # Ctrl-C's goes back last, as it could otherwise raise before the others are back.
        for number in reversed(self._handlers):
            _handle(number, self._handlers[number])
        for number, frame in self:
            with sharing.released():
                self._handlers[number](number, frame)

    def _hold(self, number: int, frame: Any) -> None:
        self.append((number, frame))
