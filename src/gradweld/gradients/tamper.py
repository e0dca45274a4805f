"""Detects edits to `.grad` between `backward()` and `step()`."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradweld.tensors import dtensor
from gradweld.tensors.checks import is_freed

Gradients = Sequence[torch.Tensor | None]

_SAMPLE, _TRIES = 16, 8


class GradSnapshot:
    """The identity and version of each gradient. It keeps no gradient alive.

    An edit through `.data` changes neither, so the first values of one gradient on the host are
    kept too. One is enough, since such edits are made in a loop over all parameters.
    """

    def __init__(self, gradients: Gradients, bucketed: bool = False) -> None:
        self._bucketed = bucketed
        self._references = [None if g is None else weakref.ref(g) for g in gradients]
        self._versions = [None if g is None else g._version for g in gradients]
        # The number of the gradient whose values are kept.
        self.sampled: int | None = None
        self._sample = b""
        present = [i for i, version in enumerate(self._versions) if version is not None]
        # From the end, as the first parameter is often an embedding, whose gradient is mostly 0.
        for self.sampled in present[: -_TRIES - 1 : -1]:
            self._sample = _sample(gradients[self.sampled])
            if any(self._sample):
                break

    def reordered(self, places: Sequence[int | None]) -> None:
        """Each parameter now has the place that is given for it, or is new if that is None."""
        self._references = [None if i is None else self._references[i] for i in places]
        self._versions = [None if i is None else self._versions[i] for i in places]
        kept = self.sampled is not None and self.sampled in places
        self.sampled = places.index(self.sampled) if kept else None

    def same(self, gradients: Gradients, i: int) -> bool:
        gradient, reference = gradients[i], self._references[i]
        if gradient is None or reference is None:
            return gradient is None and reference is None
        if reference() is not gradient or gradient._version != self._versions[i]:
            # DDP with gradient_as_bucket_view moves gradients into its buckets, in a forward pass.
            if not (self._bucketed and gradient._is_view() and reference() is not gradient):
                return False
        return i != self.sampled or _sample(gradient) == self._sample

    def all_same(self, gradients: Gradients) -> bool:
        if self._bucketed:
            return all(self.same(gradients, i) for i in range(len(self._versions)))
        return (
            self._versions == [None if g is None else g._version for g in gradients]
            and len(self.still_there(gradients)) == len(gradients) - self._versions.count(None)
            and (self.sampled is None or self.same(gradients, self.sampled))
        )

    def is_multiplied(self, gradients: Gradients, factor: Any) -> bool:
        """Whether a loop has multiplied all gradients by `factor`, to judge by the sample."""
        sampled = None if self.sampled is None else gradients[self.sampled]
        if sampled is None or not isinstance(factor, float) or not any(self._sample):
            return False
        if any(gradient is None for gradient in gradients):
            return False
        # An edit through `.data` changes no version, and any other changes that of each.
        marks = zip(self._references, self._versions, gradients, strict=True)
        if len({bool(ref and ref() is g and g._version == v) for ref, v, g in marks}) > 1:  # type: ignore[union-attr]
            return False
        old, new = np.frombuffer(self._sample), np.frombuffer(_sample(sampled))
        slack = 2 * torch.finfo(sampled.dtype).eps
        return len(old) == len(new) and np.allclose(new, old * factor, rtol=slack, atol=0)

    def still_there(self, gradients: Gradients) -> list[int]:
        """The parameters whose gradient is still the same tensor, changed or not."""
        pairs = enumerate(zip(self._references, gradients, strict=False))
        return [i for i, (ref, g) in pairs if g is not None and ref is not None and ref() is g]

    def first_lost(self, gradients: Gradients) -> int | None:
        pairs = enumerate(zip(self._references, gradients, strict=False))
        return next((i for i, (ref, g) in pairs if ref is not None and g is None), None)

    def first_changed(self, gradients: Gradients) -> int:
        return next((i for i in range(len(self._versions)) if not self.same(gradients, i)), 0)


def is_clear(gradient: torch.Tensor | None) -> bool:
    if gradient is None:
        return True
    local = dtensor.local(gradient)
    if is_freed(local):
        return False
    return not (local.coalesce().values() if local.is_sparse else local).any()


def nonzero_later(gradients: Gradients, in_full: bool) -> list[Any]:
    """Values of which one is true if a gradient is not all 0. They wait for no device until read.

    Without `in_full`, it looks only at the start of the last gradient.
    """
    present = [gradient for gradient in gradients if gradient is not None]
    parts = []
    for gradient in reversed(present):
        local = dtensor.local(gradient).detach()
        if is_freed(local) or not (local.is_sparse or local.layout is torch.strided):
            return [True]
        parts.append(local._values() if local.is_sparse else local)
        if len(parts) == 1:
            first = parts[0]
            start = (first.view(-1)[:4096] if first.is_contiguous() else first).any()
            if not in_full or (start.is_cpu and start):
                return [start]
    return list(torch._foreach_norm(parts, 1)) if parts else []


def _sample(gradient: torch.Tensor | None) -> bytes:
    local = None if gradient is None else dtensor.local(gradient)
    # Reading from another device would wait for it.
    if local is None or not local.is_cpu or local.is_sparse or not local.is_contiguous():
        return b""
    if is_freed(local):
        return b""
    # A copy, since numpy would pin the gradient's own storage for good.
    wide = torch.complex128 if local.is_complex() else torch.float64
    return local.detach().view(-1)[:_SAMPLE].to(wide, copy=True).numpy().tobytes()
