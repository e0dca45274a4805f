"""The leaves that a window reaches and its optimizer does not train.

Their `.grad` is what they held before the window, plus the window's gradient without a loss scale.
Any code can use that as it is. Only a `gw.Optimizer` asks here, for the weight that goes with it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradweld.engine.gradients import sweeps
from gradweld.engine.gradients.snapshot import versions
from gradweld.engine.gradients.sweeps import Number
from gradweld.interop import torch_private
from gradweld.interop.tensors import dtensor


@dataclass(eq=False, slots=True)
class Origin:
    """What the owner of such a leaf may learn of the window, also after it has ended."""

    # This rank's weight, with that of a running pass. None while a pass lacks one.
    weight: Number = None
    # The gradients are means over this rank's items only.
    is_local: bool = False
    is_running: bool = False
    has_failed: bool = False


class Share:
    """One leaf's part in a window. It keeps neither the leaf nor its gradient alive."""

    __slots__ = ("_address", "_gradient", "_version", "before", "origin")

    def __init__(self, leaf: Tensor, origin: Origin, keeps_before: bool) -> None:
        self.origin = origin
        self.before: Tensor | None = None
        if keeps_before and leaf.grad is not None:
            with torch.enable_grad():
                self.before = leaf.grad.clone()
        self.note(leaf)

    def note(self, leaf: Tensor) -> None:
        gradient, key = leaf.grad, id(leaf)
        shares[key] = self
        self._gradient = None if gradient is None else weakref.ref(gradient, partial(_drop, key))
        self._version, self._address = _version(gradient), _bucket_address(gradient)

    def is_of(self, gradient: Tensor | None) -> bool:
        """Whether this is still the gradient that the window left, edited or not."""
        if self._gradient is None or gradient is None:
            return self._gradient is None and gradient is None
        if gradient is self._gradient():
            return True
        # When DDP rebuilds its buckets, in a forward pass, it moves the gradients into them.
        return bool(self._address) and _bucket_address(gradient) not in (0, self._address)

    def origin_of(self, gradient: Tensor | None) -> Origin | None:
        if self.origin.is_running:
            return self.origin
        # What a failed pass has left may have been zeroed in place, and filled again.
        is_replaced = self.origin.has_failed and self.is_edited(gradient)
        return self.origin if self.is_of(gradient) and not is_replaced else None

    def is_edited(self, gradient: Tensor | None) -> bool:
        is_same = self._gradient is not None and gradient is self._gradient()
        return is_same and gradient is not None and _version(gradient) != self._version


# The latest share of each leaf, by the leaf's id, for as long as its gradient lives.
shares: dict[int, Share] = {}


def origins(leaves: Iterable[Tensor]) -> set[Origin | None]:
    """The windows that these leaves' gradients came from. None stands for any other source."""
    found = ((shares.get(id(leaf)), leaf.grad) for leaf in leaves if leaf.grad is not None)
    return {share.origin_of(gradient) if share else None for share, gradient in found}


def forget(leaves: Iterable[Tensor]) -> None:
    """Their owner has cleared these gradients, so a window that is still open starts them anew."""
    for leaf in leaves:
        shares.pop(id(leaf), None)


class OtherLeaves:
    """Those of one window."""

    def __init__(self) -> None:
        self.origin = Origin()
        self.has_overflowed = False
        self._overflowed: set[int] = set()
        self._known: dict[int, tuple[weakref.ref[Tensor], Share]] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def __iter__(self) -> Iterator[tuple[Tensor, Share]]:
        for key, (reference, share) in list(self._known.items()):
            if (leaf := reference()) is not None:
                yield leaf, share
                continue
            del self._known[key]
            self._overflowed.discard(key)
            if shares.get(key) is share:
                del shares[key]

    def leaves(self) -> list[Tensor]:
        return [leaf for leaf, _ in self]

    def join(self, leaf: Tensor, keeps_before: bool) -> None:
        """Call it before a pass adds to the leaf. `keeps_before` says that a rescaling may come."""
        known = self._known.get(id(leaf))
        if known is None or known[0]() is not leaf:
            self._known[id(leaf)] = weakref.ref(leaf), Share(leaf, self.origin, keeps_before)

    def leave(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if (known := self._known.pop(id(leaf), None)) and shares.get(id(leaf)) is known[1]:
                del shares[id(leaf)]

    def catch_up(self) -> list[Tensor]:
        """Lets go of the leaves whose gradient was dropped, and lists those with an edited one."""
        for leaf, share in self:
            is_taken = shares.get(id(leaf), share) is not share
            if is_taken or not share.is_of(leaf.grad):
                self.leave([leaf])
            elif id(leaf) not in shares and share.is_edited(leaf.grad):
                # Its own optimizer has cleared it, and may have filled it again.
                self.leave([leaf])
        return [leaf for leaf, share in self if share.is_edited(leaf.grad)]

    def note(self) -> None:
        for leaf, share in self:
            share.note(leaf)

    def close(self) -> None:
        """The window has ended, so nothing will be rescaled any more."""
        for leaf, share in self:
            share.before = None
            if leaf.grad is None:
                self.leave([leaf])
        self._known = {}

    def drop_if_overflowed(self) -> None:
        """A torch optimizer skips what has no gradient, as it would skip under `GradScaler`."""
        leaves = [leaf for leaf in self.leaves() if leaf.grad is not None]
        if not leaves:
            return
        gradients: list[Any] = [leaf.grad for leaf in leaves]
        finite = sweeps.sizes(gradients).isfinite().tolist()
        failed = {leaf for leaf, is_finite in zip(leaves, finite, strict=True) if not is_finite}
        # An input's gradient differs from rank to rank, so it must not decide for the parameters.
        parameters = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
        if dtensor.anywhere(not failed.isdisjoint(parameters), parameters):
            failed.update(parameters)
        self.has_overflowed |= bool(failed)
        # A leaf that has lost one pass's gradient cannot have the whole batch's after a later one.
        self._overflowed.update(map(id, failed))
        for leaf in leaves:
            if id(leaf) in self._overflowed:
                leaf.grad = None


def _drop(key: int, gradient: weakref.ref[Tensor]) -> None:
    if (share := shares.get(key)) is not None and share._gradient is gradient:
        if not share.origin.is_running:
            del shares[key]


def _version(gradient: Tensor | None) -> int | None:
    return None if gradient is None or gradient.is_inference() else versions([gradient], True)[0]


def _bucket_address(gradient: Tensor | None) -> int:
    """0 unless the gradient may be a view of one of DDP's buckets."""
    if type(gradient) is Tensor and torch_private.is_view(gradient):
        return gradient.data_ptr()
    return 0
