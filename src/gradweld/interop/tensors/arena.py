"""Host memory for state, in large blocks.

numpy asks the system for huge pages behind a large array, and torch does not. With thousands of
tensors, misses in the page tables otherwise cost a step more than the arithmetic does. Each
tensor still has a storage of its own, so checkpoints and memory tools see nothing unusual.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import torch

_CPU = torch.device("cpu")
_ALIGNMENT = 64
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**16, 2**24
_TYPES: dict[torch.dtype, np.dtype[np.generic]] = {
    torch.float64: np.dtype(np.float64),
    torch.float32: np.dtype(np.float32),
    torch.float16: np.dtype(np.float16),
    # numpy has no bf16.
    torch.bfloat16: np.dtype(np.int16),
    torch.int8: np.dtype(np.int8),
    torch.bool: np.dtype(np.bool_),
}


class Arena:
    def __init__(self) -> None:
        self._block = np.empty(0, np.uint8)
        self._used = 0
        self._given = 0

    def zeros(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> torch.Tensor:
        """A tensor of zeros with these gapless strides. Call it outside inference mode."""
        size, steps = _in_bytes(shape, strides, dtype)
        if device != _CPU or not size:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
        block, offset = self._take(size)
        tensor = torch.from_numpy(np.ndarray(shape, _TYPES[dtype], block, offset, steps))
        return tensor.view(dtype).detach() if dtype is torch.bfloat16 else tensor

    def _take(self, size: int) -> tuple[np.ndarray, int]:
        """A block, and the offset in it of `size` free bytes."""
        self._given += size
        if self._used + size > len(self._block):
            # Blocks grow with what has been asked for, so that a small model wastes little.
            block = min(max(self._given - size, _SMALLEST_BLOCK), _LARGEST_BLOCK)
            if size > block // 4:
                return _zeros(size), 0
            self._block, self._used = _zeros(block), 0
        offset = self._used
        self._used += size + -size % _ALIGNMENT
        return self._block, offset


@functools.lru_cache(maxsize=256)
def _in_bytes(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> tuple[int, tuple[int, ...]]:
    """A tensor's size and its strides."""
    return math.prod(shape) * dtype.itemsize, tuple(n * dtype.itemsize for n in strides)


def _zeros(size: int) -> np.ndarray:
    block = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]
