"""Host memory for state, in large blocks.

numpy asks the system for huge pages behind a large array, and torch does not. With thousands of
tensors, misses in the page tables otherwise cost a step more than the arithmetic does. Each
tensor still has a storage of its own, so checkpoints and memory tools see nothing unusual.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 64
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**16, 2**24


class Arena:
    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._given = 0

    def empty(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
    ) -> torch.Tensor:
        """Like `torch.empty_strided`, for gapless strides."""
        size = math.prod(shape) * dtype.itemsize
        if device.type != "cpu" or not size:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        storage: Any = torch.from_numpy(self._take(size)).untyped_storage()
        # Spares `layout.is_read_only` its question to the system.
        storage.writable = True
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)

    def _take(self, size: int) -> np.ndarray:
        # Blocks grow with what has been asked for, so that a small model wastes little.
        block = min(max(self._given, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        self._given += size
        if size > len(self._free):
            if size > block // 4:
                return _aligned(size)
            self._free = _aligned(block)
        piece, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return piece


def _aligned(size: int) -> np.ndarray:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]
