"""Dicts that say when they change, so that a step need not look through all state to find out."""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

_OF_ONE_KEY = "__setitem__", "__delitem__", "pop", "setdefault"
_OF_ANY_KEY = "__ior__", "clear", "popitem", "update"


def _reporting(cls: Any) -> Any:
    def wrap(method: Callable[..., Any], keyed: bool) -> Callable[..., Any]:
        def mutate(self: Any, *args: Any, **kwargs: Any) -> Any:
            # A wrapper such as SAM writes keys of its own on every step, which concern no program.
            if not keyed or self.is_watched(args[0]):
                self.changed()
            return method(self, *args, **kwargs)

        return mutate

    for name in _OF_ONE_KEY + _OF_ANY_KEY:
        setattr(cls, name, wrap(getattr(cls, name), name in _OF_ONE_KEY))
    return cls


def _do_nothing() -> None:
    pass


@_reporting
class Entries(dict[str, Any]):
    """One parameter's state. A copy or a pickle of it is a plain dict."""

    changed: Callable[[], None] = staticmethod(_do_nothing)
    watched: Collection[str] = ()

    def is_watched(self, key: Any) -> bool:
        return key in self.watched

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Protocol 2 is that of `torch.save`, and `weights_only=True` refuses a call of `dict`.
        return dict if protocol > 2 else OrderedDict, (), None, None, iter(self.items())


@_reporting
class States(defaultdict[Any, Any]):
    """`optimizer.state`. A copy or a pickle of it is a plain defaultdict."""

    changed: Callable[[], None] = staticmethod(_do_nothing)
    # The keys that each new `Entries` watches.
    watched: Collection[str] = ()

    def is_watched(self, key: Any) -> bool:
        return isinstance(key, torch.Tensor)

    def __missing__(self, key: Any) -> Entries:
        # An empty entry changes no program, so it is not reported. Edits of the entry are.
        entries = Entries()
        entries.changed, entries.watched = self.changed, self.watched
        dict.__setitem__(self, key, entries)
        return entries

    def __reduce_ex__(self, protocol: Any) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())


class Polled:
    """Plain dicts that other code has put in place of those above, and may go on editing."""

    def __init__(self, dicts: Iterable[tuple[dict[Any, Any], Collection[Any]]]) -> None:
        """Each dict comes with the keys that matter."""
        self._seen = [(each.get, keys, list(map(each.get, keys))) for each, keys in dicts]

    def changed(self) -> bool:
        return not all(all(map(operator.is_, map(get, keys), old)) for get, keys, old in self._seen)


class Cache:
    """What was built on the state as it stood.

    It empties as soon as the state is edited, so that state which a trainer moves off a device is
    really freed.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        # The `TensorTable`, and an executor for each kind of call.
        self.tensors: Any = None
        self.executors: dict[Any, Any] = {}
        self.polled: Polled | None = None
        # The shardings of the last gradients, if each was that of its parameter.
        self.fitting_specs: list[Any] = []
        # Which parameters had a gradient in the last step, if not all of them had.
        self.had_gradient = b""
        # With `update_in_backward`, each parameter's bucket.
        self.buckets: list[range] = []
