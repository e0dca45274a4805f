"""Tensors laid out at random inside larger buffers, whose other entries must not change."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st

# Wider than the widest vector.
_FENCE = 80


class Layout(NamedTuple):
    # The dimensions from the slowest to the fastest.
    order: tuple[int, ...]
    # Unused entries after each element of the fastest dimension, and after each of its lines.
    gap: int = 0
    padding: int = 0
    # In bytes, so the tensor may be misaligned.
    offset: int = 0


@st.composite
def layouts(draw, ndim):
    order = draw(st.just(range(ndim)) | st.permutations(range(ndim)))
    gap, padding = draw(st.sampled_from([(0, 0)] * 5 + [(1, 0), (0, 3), (2, 1)]))
    return Layout(tuple(order), gap, padding, draw(st.sampled_from([0, 8, 24, 1, 4, 6])))


class Fences:
    def __init__(self):
        self._buffers = []

    def place(self, name, tensor, layout, filler):
        """A copy of `tensor` with `filler` all around it, and in its gaps."""
        strides, step = [0] * tensor.ndim, 1 + layout.gap
        for dim in reversed(layout.order):
            strides[dim] = step
            step = step * max(tensor.shape[dim], 1) + layout.padding
        length = step + 2 * _FENCE
        memory = bytearray(layout.offset + length * tensor.itemsize)
        buffer = torch.frombuffer(memory, dtype=tensor.dtype, offset=layout.offset).fill_(filler)
        outside = torch.ones(length, dtype=torch.bool)
        outside.as_strided(tensor.shape, strides, _FENCE).fill_(False)
        raw = buffer.view(torch.uint8).view(length, -1)
        self._buffers.append((name, raw, outside, raw[outside]))
        return buffer.as_strided(tensor.shape, strides, _FENCE).copy_(tensor.detach())

    def assert_intact(self):
        for name, raw, outside, before in self._buffers:
            assert torch.equal(raw[outside], before), f"memory around {name} was written"
