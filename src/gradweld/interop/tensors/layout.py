"""Questions about how a tensor lies in memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch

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
    if not (size := tensor.nbytes):
        return False
    offset = int(tensor.storage_offset())
    end = (size if tensor.is_contiguous() else span(tensor)) + (offset and offset * tensor.itemsize)
    # torch's symbolic zeros have a storage of the full size, at address 0.
    return end > tensor.untyped_storage().nbytes() or not tensor.data_ptr()
