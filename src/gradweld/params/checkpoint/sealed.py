"""State of unknown structure, which a distributed checkpoint must save and load as one object."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch


class Sealed(int):
    """A tuple in the guise of a number.

    A load fills only the keys that an optimizer has before its first step, so this state must be
    one value. When torch flattens a state dict, it admits no such value but a tensor or a number.
    """

    _items: tuple[Any, ...]

    @classmethod
    def of(cls, items: tuple[Any, ...]) -> Sealed:
        sealed = cls()
        # A copy, since an asynchronous save takes a number to be one that cannot change.
        sealed._items = copy.deepcopy(items)
        return sealed

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __getitem__(self, index: int) -> Any:
        return self._items[index]

    def __repr__(self) -> str:
        return f"Sealed{self._items!r}"

    def __deepcopy__(self, memo: Any) -> Sealed:
        return self.of(self._items)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `weights_only=True` calls no other constructor of a container, not even `tuple`.
        return OrderedDict, ([("sealed", self._items)],)


class SealedWhole(Sealed):
    """For `full_state_dict=True`, whose load takes any container from a file apart."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        carrier = torch.zeros(())
        vars(carrier)["sealed"] = self._items
        return carrier.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def opened(value: Any) -> Any:
    """The tuple that was sealed, whether or not it has been through a file."""
    if isinstance(value, Mapping) and value.keys() == {"sealed"}:
        return value["sealed"]
    return tuple(value) if isinstance(value, Sealed) else getattr(value, "sealed", value)
