"""Noticing, on every step and cheaply, that a tensor's type, layout or memory has changed."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gradweld.interop import torch_private
from gradweld.interop.tensors import layout

Tensors = list[Any]

# The native loop reads torch's private C++ records, and a probe cannot prove that a new release
# has left them alone. Add a version once tests/tensors has passed on it.
TESTED_TORCH = "2.11", "2.13", "2.16"


class Watch:
    """Remembers the type, device, shape, strides and storage of `count` tensors.

    The tensors are passed anew each time, and any of them may be None. With `may_move`, a new
    address alone is no change. At first every tensor counts as changed.
    """

    def __init__(self, count: int, ndim: int, may_move: bool) -> None:
        # What `compare` found for each tensor.
        self.pointers = np.zeros(count, np.int64)
        self.present = np.zeros(count)
        self.changed = np.zeros(count, np.int64)
        self._may_move = may_move
        self._rows: Any = [None] * count
        self._found = 0

    @property
    def found(self) -> int:
        """How many tensors were not None in the last comparison."""
        return self._found

    def compare(self, tensors: Tensors, skip: int, first: int, stop: int) -> int:
        """Counts the changes in `tensors[i - skip]`, for i from `first` to `stop`.

        A change is reported once. Call `accept` for it, or `forget` to have it reported again.
        """
        self._found = 0
        for i in range(first, stop):
            tensor = tensors[i - skip]
            self.present[i], self.changed[i] = tensor is not None, False
            if tensor is not None:
                self._found += 1
                row = self._read(i, tensor)
                self.changed[i], self._rows[i] = row is None or row != self._rows[i], row
        return int(self.changed[first:stop].sum())

    def accept(self, numbers: Sequence[int], tensors: Tensors) -> None:
        """Prepares to read these tensors' pointers, from the next comparison on."""

    def forget(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._rows[number] = None

    def _read(self, number: int, t: torch.Tensor) -> tuple[Any, ...] | None:
        if t.layout is not torch.strided or layout.outruns_storage(t):
            return None
        self.pointers[number] = pointer = t.data_ptr()
        place = None if self._may_move else pointer
        return type(t), t.dtype, t.device, t.shape, t.stride(), t.is_neg(), place


class NativeWatch(Watch):
    def __init__(self, count: int, ndim: int, may_move: bool) -> None:
        # Imported here, so that gradweld works where llvmlite does not.
        from gradweld.compiler.lower.llvm import layouts

        super().__init__(count, ndim, may_move)
        self._rows = np.zeros((count, layouts.FIXED + 2 * ndim), np.int64)
        self._offsets = np.zeros(count, np.int64)
        arrays = self._rows, self._offsets, self.pointers, self.present, self.changed
        addresses = (array.ctypes.data for array in arrays)
        self._job = (ctypes.c_int64 * 8)(may_move, self._rows.shape[1], *addresses)
        native = functools.partial(layouts.function()[0], ctypes.addressof(self._job))
        self.compare = native  # type: ignore[method-assign]

    @property
    def found(self) -> int:
        return int(self._job[7])

    def accept(self, numbers: Sequence[int], tensors: Tensors) -> None:
        self._offsets[numbers] = [t.storage_offset() * t.element_size() for t in tensors]

    def forget(self, numbers: Sequence[int]) -> None:
        self._rows[numbers] = 0


def watch(count: int, ndim: int, may_move: bool) -> Watch:
    """A watch over tensors of up to `ndim` dimensions: the native one, if it works here."""
    return (NativeWatch if native_works() else Watch)(count, ndim, may_move)


@functools.cache
def native_works() -> bool:
    """Whether the native loop may be used with this torch."""
    version = ".".join(torch.__version__.split(".")[:2])
    return version in TESTED_TORCH and passes_probe()


def passes_probe() -> bool:
    """Whether the native loop compiles, and sees each kind of change in a probe."""
    try:
        with torch.inference_mode(False):
            return _sees_changes()
    except Exception:
        return False


def _sees_changes() -> bool:
    trial, whole = NativeWatch(1, 6, may_move=False), torch.ones(4, 3, device="cpu")
    probe, deep = whole[1:], whole.view(2, 2, 3, 1, 1, 1)

    def changes(tensor: torch.Tensor) -> bool:
        return bool(trial.compare([tensor], 0, 0, 1))

    def differ(first: torch.Tensor, second: torch.Tensor) -> bool:
        changes(first)
        return not changes(first) and changes(second)

    others = [whole[:3], whole[1:3], probe.T, probe.view(torch.int32)]
    others.append(torch_private.negated_view(probe))
    if not (all(differ(probe, other) for other in others) and differ(deep, deep.transpose(0, 1))):
        return False
    trial.accept([0], [probe])
    changes(probe)
    if trial.pointers[0] != probe.data_ptr():
        return False
    torch_private.copy_on_write(probe)
    return changes(probe)
