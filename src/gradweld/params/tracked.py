"""Dicts that say when they change, so that a step need not look through all state to find out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

_MUTATORS = (
    "__setitem__",
    "__delitem__",
    "__ior__",
    "clear",
    "pop",
    "popitem",
    "setdefault",
    "update",
)


def _reporting(cls: Any) -> Any:
    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        def mutate(self: Any, *args: Any, **kwargs: Any) -> Any:
            self.changed()
            return method(self, *args, **kwargs)

        return mutate

    for name in _MUTATORS:
        setattr(cls, name, wrap(getattr(cls, name)))
    return cls


def _do_nothing() -> None:
    pass


@_reporting
class Entries(dict[str, Any]):
    """One parameter's state. A copy or a pickle of it is a plain dict."""

    changed: Callable[[], None] = staticmethod(_do_nothing)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


@_reporting
class States(defaultdict[Any, Any]):
    """`optimizer.state`. A copy or a pickle of it is a plain defaultdict."""

    changed: Callable[[], None] = staticmethod(_do_nothing)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())


class Cache:
    """What was built on the state as it stood.

    It empties as soon as the state is edited, so that state which a trainer moves off a device is
    really freed.
    """

    def __init__(self) -> None:
        # The `TensorTable`, and an executor for each kind of call.
        self.tensors: Any = None
        self.executors: dict[Any, Any] = {}
        # The shardings of the last gradients, if each was that of its parameter.
        self.fitting_specs: list[Any] = []
        # Which parameters had a gradient in the last step, if not all of them had.
        self.had_gradient = b""

    def clear(self) -> None:
        self.tensors, self.executors, self.fitting_specs = None, {}, []
        self.had_gradient = b""
