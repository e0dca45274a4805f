"""Dicts that say when they change, so that a step need not look through all state to find out."""

from __future__ import annotations

import operator
import weakref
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


class Version:
    """Counts the edits of a table's parameters, groups and state.

    Whatever holds state tensors listens, and lets go of them at once. State that a trainer moves
    off a device is then really freed. Other caches compare `number`.
    """

    def __init__(self) -> None:
        self.number = 0
        # Weak, since the state refers to this object: a cycle would keep it until a collection.
        self._listeners: list[weakref.WeakMethod[Callable[[], None]]] = []

    def listen(self, method: Callable[[], None]) -> None:
        self._listeners.append(weakref.WeakMethod(method))

    def advance(self) -> None:
        self.number += 1
        for listener in self._listeners:
            if (method := listener()) is not None:
                method()
