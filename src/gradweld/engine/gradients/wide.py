"""Summing many passes into 16-bit gradients, whose own sums would stall."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from gradweld.engine.gradients import sweeps
from gradweld.engine.gradients.snapshot import versions
from gradweld.interop.tensors import dtensor

# bf16 loses about 0.5% over this many passes, and 13% over 512.
NARROW_PASSES = 16
# A share of this size moves a bf16 number by a few steps at most, so its roundings do not cancel.
SMALL_SHARE, SMALL_PASSES = 1 / 48, 2


class WideSums:
    """fp32 copies of 16-bit gradients. During a pass, `.grad` holds only that pass's share."""

    def __init__(self) -> None:
        # By the gradient's id: the gradient, its version, and the sum that it was rounded from.
        self._kept: dict[int, tuple[weakref.ref[Tensor], int | None, Tensor]] = {}
        # Between `take` and `put_back`, by leaf.
        self.taken: dict[Tensor, Tensor] = {}

    def take(self, leaves: Iterable[Tensor]) -> None:
        """Moves each 16-bit gradient to its sum, and leaves zeros."""
        kept, self._kept = self._kept, {}
        gradients: dict[Tensor, Any] = {leaf: leaf.grad for leaf in leaves if _is_narrow(leaf.grad)}
        for leaf, gradient in gradients.items():
            reference, version, total = kept.pop(id(gradient), (lambda: None, None, None))
            is_current = reference() is gradient and [version] == versions([gradient], True)
            self.taken[leaf] = total if is_current else dtensor.local(gradient).float()  # type: ignore[assignment]
        for gradient in gradients.values():
            dtensor.local(gradient).zero_()

    def put_back(self) -> None:
        """Adds to each sum what has arrived since `take`, and rounds the sum into `.grad`."""
        taken, self.taken = self.taken, {}
        totals: dict[Tensor, Any] = {}
        for leaf, total in taken.items():
            if (gradient := leaf.grad) is not None and sweeps.is_rewritable(gradient):
                dtensor.local(gradient).copy_(total.add_(dtensor.local(gradient)))
                totals[gradient] = total
            elif gradient is not None:
                with torch.enable_grad():
                    leaf.grad = gradient + dtensor.like(gradient, total.to(gradient.dtype))
        # Only now, since gradients may share a version counter.
        for gradient, total in totals.items():
            self._kept[id(gradient)] = weakref.ref(gradient), versions([gradient], True)[0], total


def _is_narrow(gradient: Tensor | None) -> bool:
    return gradient is not None and gradient.itemsize < 4 and sweeps.is_rewritable(gradient)
