"""Detects edits to `.grad` between `backward()` and `step()`."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from gradweld.interop import torch_private
from gradweld.interop.tensors import dtensor
from gradweld.interop.tensors.checks import is_freed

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
        self._versions = torch_private.versions(gradients)
        # The number of the gradient whose values are kept.
        self.sampled: int | None = None
        self._sample, self._dtype = b"", torch.float32
        present = [i for i, version in enumerate(self._versions) if version is not None]
        # From the end, as the first parameter is often an embedding, whose gradient is mostly 0.
        for self.sampled in present[: -_TRIES - 1 : -1]:
            gradient: Any = gradients[self.sampled]
            self._sample, self._dtype = _sample(gradient), gradient.dtype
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
        if reference() is not gradient or torch_private.version(gradient) != self._versions[i]:
            # DDP with gradient_as_bucket_view moves gradients into its buckets, in a forward pass.
            if not (
                self._bucketed and torch_private.is_view(gradient) and reference() is not gradient
            ):
                return False
        if i != self.sampled:
            return True
        if gradient.dtype is self._dtype or not (self._sample and (now := _sample(gradient))):
            return _sample(gradient) == self._sample
        # `model.double()` converts a gradient in place.
        old = torch.frombuffer(bytearray(self._sample), dtype=self._dtype).to(gradient.dtype)
        return old.view(torch.uint8).numpy().tobytes() == now

    def all_same(self, gradients: Gradients) -> bool:
        if self._bucketed:
            return all(self.same(gradients, i) for i in range(len(self._versions)))
        return (
            self._versions == torch_private.versions(gradients)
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
        now = torch_private.versions(gradients)
        marks = zip(self._references, self._versions, gradients, now, strict=True)
        if len({bool(ref and ref() is g and old == new) for ref, old, g, new in marks}) > 1:
            return False
        if len(sample := _sample(sampled)) != len(self._sample):
            return False
        old, new = (
            torch.frombuffer(bytearray(b), dtype=sampled.dtype) for b in (self._sample, sample)
        )
        return torch.allclose(new, old * factor, rtol=2 * torch.finfo(new.dtype).eps, atol=0)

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


def all_clear(gradients: Gradients) -> bool:
    return all(map(is_clear, [gradient for gradient in gradients if gradient is not None]))


def nonzero_later(gradients: Gradients, in_full: bool) -> list[Any]:
    """Values of which one is true if a gradient is not all 0. They wait for no device until read.

    Without `in_full`, it looks only at the start of the last gradient.
    """
    parts = []
    for gradient in (gradient for gradient in reversed(gradients) if gradient is not None):
        if not in_full and (sample := _sample(gradient)):
            return [any(sample)]
        local = dtensor.local(gradient).detach()
        if is_freed(local) or not (local.is_sparse or local.layout is torch.strided):
            return [True]
        parts.append(torch_private.uncoalesced_values(local) if local.is_sparse else local)
        if len(parts) == 1:
            first = parts[0]
            start = (first.view(-1)[:4096] if first.is_contiguous() else first).any()
            if not in_full or (start.is_cpu and start):
                return [start]
    return list(torch_private.foreach("norm")(parts, 1)) if parts else []


def _sample(gradient: torch.Tensor | None) -> bytes:
    """The bytes of its first values, if they can be had without waiting for a device."""
    local = None if gradient is None else dtensor.local(gradient)
    if local is None or not local.is_cpu or local.layout is not torch.strided:
        return b""
    if not local.is_contiguous() or is_freed(local):
        return b""
    if type(local) is not torch.Tensor:
        # A subclass need not keep its values in its own storage.
        local = torch.tensor(local.detach().view(-1)[:_SAMPLE].tolist(), dtype=local.dtype)
    # From memory, since torch's own calls would take a tenth of a small model's backward pass.
    address = local.data_ptr()
    size = min(local.numel(), _SAMPLE) * local.itemsize
    return ctypes.string_at(address, size) if address else b""
