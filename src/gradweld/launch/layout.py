"""Questions about how a tensor lies in memory."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradweld.errors import RecipeError

Strides = tuple[int, ...]


def contiguous(shape: Sequence[int]) -> Strides:
    return strides_in(shape, range(len(shape)))


def strides_in(shape: Sequence[int], order: Sequence[int]) -> Strides:
    """Gapless strides, with the dimensions in `order` from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def memory_order(strides: Strides) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def dense(tensor: torch.Tensor) -> Strides:
    """The gapless layout that is nearest to the tensor's own. Kernels work in this one."""
    if tensor.is_contiguous():
        return contiguous(tensor.shape)
    return strides_in(tensor.shape, memory_order(tensor.stride()))


def lies_as(tensor: torch.Tensor, strides: Strides) -> bool:
    """Whether a kernel that expects `strides` may use the tensor's memory as it is."""
    own = tensor.stride()
    same = own == strides or tensor.numel() == 0
    same = same or all(a == b or n == 1 for a, b, n in zip(own, strides, tensor.shape, strict=True))
    return same and not tensor.is_neg()


def copy_as(
    tensor: torch.Tensor, strides: Strides, dtype: torch.dtype | None = None
) -> torch.Tensor:
    copy = torch.empty_strided(
        tensor.shape, strides, dtype=dtype or tensor.dtype, device=tensor.device
    )
    return copy.copy_(tensor.detach())


def span(tensor: torch.Tensor) -> int:
    """The bytes from the tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.element_size()


def outruns_storage(tensor: torch.Tensor) -> bool:
    end = int(tensor.storage_offset()) * tensor.element_size() + span(tensor)
    # torch's symbolic zeros have a storage of the full size, at address 0.
    return tensor.numel() > 0 and (end > tensor.untyped_storage().nbytes() or not tensor.data_ptr())


def is_read_only(tensor: torch.Tensor) -> bool:
    """Whether a write would kill the process, as one to a file mapped for reading does."""
    storage: Any = tensor.untyped_storage()
    if storage.resizable() or hasattr(storage, "writable") or not hasattr(os, "readv"):
        return False
    if not tensor.is_cpu or not tensor.numel() or storage.is_shared():
        return False
    # The system writes one byte back as it was, and reports a fault rather than raising a signal.
    byte = (ctypes.c_char * 1).from_address(tensor.data_ptr())
    source, sink = os.pipe()
    try:
        os.write(sink, byte)
        os.readv(source, [byte])
    except OSError as error:
        return error.errno == errno.EFAULT
    finally:
        os.close(source)
        os.close(sink)
    storage.writable = True
    return False


def refuse_overlap(
    tensors: Sequence[torch.Tensor], describe: Callable[[int], str], read: int = 0
) -> None:
    """The first `read` tensors are not written, and so may share memory among themselves."""
    if overlap := _find_overlap(tensors, read):
        first, second = map(describe, sorted(overlap))
        if min(overlap) < read:
            raise RecipeError(f"{first} shares memory with {second}, which is written. Clone it")
        raise RecipeError(
            f"{first} shares memory with {'itself' if first == second else second}, so it would "
            "be updated twice. Tie weights by using one Parameter, or clone them"
        )


def _find_overlap(tensors: Sequence[torch.Tensor], read: int) -> tuple[int, int] | None:
    """The places of two tensors that share memory; the same place twice if one overlaps itself."""
    spans = sorted(
        (str(t.device), t.data_ptr(), t.data_ptr() + span(t), i)
        for i, t in enumerate(tensors)
        if t.numel()
    )
    open_spans: list[tuple[str, int, int, int]] = []
    for device, start, stop, i in spans:
        if i >= read and not tensors[i].is_contiguous() and _repeats(tensors[i]):
            return i, i
        open_spans = [s for s in open_spans if s[0] == device and s[2] > start]
        for *_, j in open_spans:
            # Column slices of one matrix interleave without touching.
            if max(i, j) >= read and np.shares_memory(
                _addresses(tensors[i]), _addresses(tensors[j])
            ):
                return j, i
        open_spans.append((device, start, stop, i))
    return None


def _repeats(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """An array over the tensor's addresses, for numpy's overlap solver. It is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(type("Addresses", (), {"__array_interface__": interface})())
