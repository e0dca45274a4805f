"""The leaves that a window reaches and its optimizer does not train.

Their `.grad` is what they held before the window, plus the window's gradient without a loss scale.
Any code can use that as it is. Only a `gw.Optimizer` asks here, for the weight that goes with it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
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
    """One leaf's part in a window. It is a hook on the leaf, and so lives no longer than that."""

    # Tells torch.save that the hook is not meant to be saved.
    __torch_unserializable__ = True

    def __init__(self, leaf: Tensor, origin: Origin, keeps_before: bool) -> None:
        forget([leaf])
        self.origin, self._key = origin, id(leaf)
        # None once the window has ended, since a weak reference blocks `swap_tensors`.
        self.leaf: Callable[[], Tensor | None] | None = weakref.ref(leaf)
        self.before: Tensor | None = None
        if keeps_before and leaf.grad is not None:
            with torch.enable_grad():
                self.before = leaf.grad.clone()
        # The gradient that overflowed, and was taken away from the leaf.
        self.lost: Tensor | None = None
        self.is_over = False
        self._handle = leaf.register_hook(self)  # type: ignore[no-untyped-call]
        shares[self._key] = weakref.ref(self, partial(_drop, self._key))
        self.note(leaf)

    def __call__(self, _: Tensor) -> None:
        """A pass is about to add to the leaf. Only now can a cleared gradient be told."""
        if not self.origin.is_running:
            leaf = self.leaf and self.leaf()
            if leaf is None or sweeps.is_clear(leaf.grad):
                self.retire()

    def retire(self) -> None:
        self.is_over, self.before, self.lost = True, None, None
        self._handle.remove()
        if share_of_id(self._key) is self:
            del shares[self._key]

    def note(self, leaf: Tensor) -> None:
        gradient = leaf.grad
        self._gradient = None if gradient is None else weakref.ref(gradient)
        self._version, self._address = _version(gradient), _bucket_address(gradient)

    def has_changed(self, gradient: Tensor | None) -> bool:
        if self._gradient is None or gradient is None:
            return self._gradient is not None or gradient is not None
        if gradient is self._gradient():
            return _version(gradient) != self._version
        # When DDP rebuilds its buckets, in a forward pass, it moves the gradients into them.
        return not self._address or _bucket_address(gradient) in (0, self._address)


# The latest share of each leaf, by the leaf's id.
shares: dict[int, weakref.ref[Share]] = {}


def share_of_id(key: int) -> Share | None:
    return reference() if (reference := shares.get(key)) else None


def origins(leaves: Iterable[Tensor]) -> set[Origin | None]:
    """The windows that these leaves' gradients came from. None stands for any other source."""
    found: set[Origin | None] = set()
    for leaf in leaves:
        share = share_of_id(id(leaf))
        if leaf.grad is not None or (share and share.lost is not None):
            is_cleared = share and share.origin.has_failed and share.has_changed(leaf.grad)
            found.add(None if share is None or is_cleared else share.origin)
    return found


def with_lost(leaves: Iterable[Tensor]) -> list[Any]:
    """Their gradients, with those that have overflowed, so that their owner's guard sees them."""
    pairs = ((leaf.grad, share_of_id(id(leaf))) for leaf in leaves)
    return [share.lost if gradient is None and share else gradient for gradient, share in pairs]


def forget(leaves: Iterable[Tensor]) -> None:
    """Their gradients are no longer just what a window has left."""
    for leaf in leaves:
        if (share := share_of_id(id(leaf))) is not None:
            if share.leaf is None or sweeps.is_clear(leaf.grad):
                share.retire()
            else:
                # Its window is open, and will see at its next pass that the gradient has changed.
                del shares[id(leaf)]


class OtherLeaves:
    """Those of one window."""

    def __init__(self) -> None:
        self.origin = Origin()
        self.has_overflowed = False
        self._shares: dict[int, Share] = {}
        self._ended: list[weakref.ref[Share]] = []

    def __del__(self) -> None:
        for share in [*self._shares.values(), *(reference() for reference in self._ended)]:
            if share is not None:
                share.retire()

    def __bool__(self) -> bool:
        return bool(self._shares)

    def __iter__(self) -> Iterator[tuple[Tensor, Share]]:
        for key, share in list(self._shares.items()):
            if not share.is_over and share.leaf and (leaf := share.leaf()) is not None:
                yield leaf, share
            else:
                self._shares.pop(key).retire()

    def leaves(self) -> list[Tensor]:
        return [leaf for leaf, _ in self]

    def join(self, leaf: Tensor, keeps_before: bool) -> None:
        """Call it before a pass adds to the leaf. `keeps_before` says that a rescaling may come."""
        known = self._shares.get(id(leaf))
        if known is None or known.is_over or not known.leaf or known.leaf() is not leaf:
            self._shares[id(leaf)] = Share(leaf, self.origin, keeps_before)

    def leave(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if (share := self._shares.pop(id(leaf), None)) is not None:
                share.retire()

    def catch_up(self) -> list[Tensor]:
        """Lets go of the leaves whose gradient was dropped, and lists those with a changed one."""
        changed = [leaf for leaf, share in self if share.has_changed(leaf.grad)]
        # FSDP2 calls no hook before it adds, so a new gradient is taken to follow a cleared one.
        self.leave(leaf for leaf in changed if leaf.grad is None or self._is_new_shard(leaf))
        return [leaf for leaf in changed if id(leaf) in self._shares]

    def note(self) -> None:
        for leaf, share in self:
            share.note(leaf)

    def close(self) -> None:
        """The window has ended. The shares stay for the leaves' owners while this object lives."""
        for leaf, share in self:
            share.before = share.leaf = None
            self._ended.append(weakref.ref(share))
            if leaf.grad is None and share.lost is None:
                share.retire()
        self._shares = {}

    def drop_if_overflowed(self, agree: Callable[[bool], bool] = bool) -> None:
        """A torch optimizer skips what has no gradient, as it would skip under `GradScaler`.

        `agree` says whether a parameter's gradient has overflowed on any rank that averages them.
        """
        present: dict[Tensor, Any] = {t: t.grad for t in self.leaves() if t.grad is not None}
        finite = sweeps.sizes(list(present.values())).isfinite().tolist() if present else []
        failed = {leaf for leaf, is_finite in zip(present, finite, strict=True) if not is_finite}
        # An input's gradient differs from rank to rank, so it must not decide for the parameters.
        parameters = [leaf for leaf in present if isinstance(leaf, nn.Parameter)]
        if agree(dtensor.anywhere(not failed.isdisjoint(parameters), parameters)):
            failed.update(parameters)
        self.has_overflowed |= bool(failed)
        for leaf, gradient in present.items():
            share = self._shares[id(leaf)]
            if leaf in failed:
                share.lost = gradient.detach() * torch.nan
            # A leaf that has lost one pass's gradient cannot have the whole batch's afterwards.
            if share.lost is not None:
                leaf.grad = share.before = None

    def _is_new_shard(self, leaf: Tensor) -> bool:
        noted = self._shares[id(leaf)]._gradient
        return dtensor.is_distributed(leaf) and (noted is None or noted() is not leaf.grad)


def _drop(key: int, share: weakref.ref[Share]) -> None:
    if shares.get(key) is share:
        del shares[key]


def _version(gradient: Tensor | None) -> int | None:
    return None if gradient is None or gradient.is_inference() else versions([gradient], True)[0]


def _bucket_address(gradient: Tensor | None) -> int:
    """0 unless the gradient may be a view of one of DDP's buckets."""
    if type(gradient) is Tensor and torch_private.is_view(gradient):
        return gradient.data_ptr()
    return 0
