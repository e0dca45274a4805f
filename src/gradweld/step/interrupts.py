"""Making Ctrl-C wait for the last write."""

import _signal  # type: ignore[import-not-found]
from typing import Any

# These are the C functions. Their wrappers in `signal` take ten times as long, to make enums.
_handle, _handler = _signal.signal, _signal.getsignal


class uninterrupted:
    """Holds back Python's handlers of SIGINT and SIGTERM, which may raise or save a checkpoint."""

    def __enter__(self) -> None:
        self._held: list[tuple[int, Any]] = []
        self._handlers: dict[int, Any] = {}
        try:
            for number in (_signal.SIGINT, _signal.SIGTERM):
                if callable(_handler(number)):
                    self._handlers[number] = _handle(number, self._hold)
        except ValueError:
            # This is not the main thread, and handlers run only there.
            pass

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            _handle(number, handler)
        for number, frame in self._held:
            self._handlers[number](number, frame)

    def _hold(self, number: int, frame: Any) -> None:
        self._held.append((number, frame))
