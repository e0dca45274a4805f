"""Noticing, on every step and cheaply, that a tensor is no longer what a launch was built for."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradweld.launch import layout

_handle = operator.attrgetter("_cdata")


class Watch:
    """Remembers each tensor's dtype, device, shape and strides, and reads its pointer afresh.

    `given` tensors come anew with each check, and `kept` ones stay the same objects.
    """

    def __init__(self, given: Sequence[torch.Tensor], kept: Sequence[torch.Tensor]) -> None:
        self._kept = kept
        self.pointers = np.zeros(len(given) + len(kept), np.int64)
        self._expected = self._read(given)

    def holds(self, given: Sequence[torch.Tensor]) -> bool:
        return bool(self._read(given) == self._expected)

    def _read(self, given: Sequence[torch.Tensor]) -> Any:
        tensors = [*given, *self._kept]
        if any(t.layout is not torch.strided or layout.outruns_storage(t) for t in tensors):
            return None
        self.pointers[:] = [tensor.data_ptr() for tensor in tensors]
        return [(type(t), t.dtype, t.device, t.shape, t.stride(), t.is_neg()) for t in tensors]


class CompiledWatch(Watch):
    def __init__(self, given: Sequence[torch.Tensor], kept: Sequence[torch.Tensor]) -> None:
        from gradweld.lower.llvm import survey

        tensors = [*given, *kept]
        count, ndim = len(tensors), max((tensor.ndim for tensor in tensors), default=0)
        extents = [(t.element_size(), layout.span(t)) if t.numel() else (0, 0) for t in tensors]
        self._extents = np.array(extents, np.int64)
        self._handles = np.zeros(survey.padded(count), np.int64)
        self._handles[len(given) : count] = list(map(_handle, kept))
        # torch refuses to swap the insides of a tensor that has a weak reference, which would
        # leave its handle dangling.
        self._pins = list(map(weakref.ref, kept))
        self._facts = bytearray(8 * count * survey.width(ndim))
        self._kept, self.pointers = kept, np.zeros(count, np.int64)
        arrays = self._handles, self._extents, self.pointers, np.frombuffer(self._facts, np.uint8)
        handles, *others = (array.ctypes.data for array in arrays)
        self._survey = functools.partial(survey.function()[0], handles, count, ndim, *others)
        self._expected = bytes(self._read(given))

    def _read(self, given: Sequence[torch.Tensor]) -> Any:
        self._handles[: len(given)] = list(map(_handle, given))
        return None if self._survey() else self._facts


def watch(given: Sequence[torch.Tensor], kept: Sequence[torch.Tensor]) -> Watch:
    return (CompiledWatch if _compiles() else Watch)(given, kept)


@functools.cache
def _compiles() -> bool:
    """Whether the compiled loop is available here, and agrees with Python on a probe."""
    try:
        probe = torch.ones(3, 5, device="cpu")[1:]
        trial = CompiledWatch([probe], [])
    except Exception:
        return False
    found = trial.holds([probe]) and trial.pointers[0] == probe.data_ptr()
    others = probe.T, probe.double(), torch._neg_view(probe)
    return bool(found) and not any(trial.holds([other]) for other in others)
