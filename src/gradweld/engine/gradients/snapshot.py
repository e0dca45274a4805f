"""Noticing that gradients were dropped, replaced or edited since a backward pass."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from gradweld.engine.gradients.sweeps import gradient_of, is_clear
from gradweld.interop import torch_private
from gradweld.interop.tensors import dtensor


class Snapshot:
    """The identity and version of each leaf's gradient. It keeps no gradient alive."""

    __slots__ = ("_references", "_sharded", "_versions", "leaves")

    def __init__(self, leaves: Sequence[Tensor], sharded: bool) -> None:
        gradients = list(map(gradient_of, leaves))
        self.leaves, self._sharded = list(leaves), sharded
        self._references = [_nothing if g is None else weakref.ref(g) for g in gradients]
        self._versions = versions(gradients, sharded)

    def matches(self) -> bool:
        gradients = list(map(gradient_of, self.leaves))
        return self._versions == versions(gradients, self._sharded) and all(
            map(operator.is_, map(operator.call, self._references), gradients)
        )

    def had_gradients(self) -> bool:
        return self._versions.count(None) < len(self._versions)

    def compared(self) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """The leaves with a gradient, by whether it is untouched, edited in place, or new."""
        gradients = list(map(gradient_of, self.leaves))
        same_versions = map(operator.eq, self._versions, versions(gradients, self._sharded))
        untouched, edited, new = list[Tensor](), list[Tensor](), list[Tensor]()
        for leaf, reference, same in zip(self.leaves, self._references, same_versions, strict=True):
            if leaf.grad is None:
                continue
            if reference() is not leaf.grad:
                new.append(leaf)
            else:
                (untouched if same else edited).append(leaf)
        return untouched, edited, new


def versions(gradients: Sequence[Tensor | None], sharded: bool) -> list[int | None]:
    found = torch_private.versions(gradients)
    if not sharded:
        return found
    # FSDP2 adds to a shard directly, which leaves the DTensor's own version as it was.
    pairs = zip(found, torch_private.versions(torch_private.local_tensors(gradients)), strict=True)
    return [None if a is None or b is None else a + b for a, b in pairs]


def first_edited(changed: Sequence[Tensor]) -> Tensor | None:
    """Among leaves whose gradient has changed, the first whose gradient was not just zeroed.

    Views of one buffer share a version counter, so zeroing one makes the others look edited.
    """
    zeroed = {leaf for leaf in changed if is_clear(leaf.grad)}
    excused = {_storage(leaf) for leaf in zeroed}
    return next((t for t in changed if t not in zeroed and _storage(t) not in excused), None)


def _storage(leaf: Tensor) -> int:
    part = dtensor.local(leaf.grad)
    return part.untyped_storage().data_ptr() if part.layout is torch.strided else id(part)


def _nothing() -> None:
    """Stands for the weak reference to a gradient that is None."""
