"""Detects edits to `.grad` between `backward()` and `step()`."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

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


def is_nonzero_later(gradient: torch.Tensor) -> torch.Tensor:
    """Whether its first values are not all 0, as a tensor, so that nobody waits for a device."""
    local = dtensor.local(gradient).detach()
    if is_freed(local):
        return torch.ones((), dtype=torch.bool)
    local = local._values() if local.is_sparse else local
    return (local.view(-1)[:4096] if local.is_contiguous() else local).any()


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
