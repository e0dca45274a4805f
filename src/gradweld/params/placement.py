"""Which part of a parameter this process holds."""

from __future__ import annotations

from typing import NamedTuple

import torch

from gradweld.interop.tensors import dtensor, layout


class Placement(NamedTuple):
    """A block of a tensor. A replicated tensor is the one block that covers it."""

    # The shape of the whole tensor.
    shape: tuple[int, ...]
    # Where this rank's block starts, and its shape.
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    # How many different blocks the ranks hold.
    parts: int
    # Whether the block counts in global sums. Of a weight that stages share, one copy counts.
    counted: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str, counted: bool = True) -> Placement:
        shape = tuple(tensor.shape) + (2,) * tensor.is_complex()
        if dtensor.is_distributed(tensor):
            return cls(shape, *dtensor.shard_of(tensor, name), counted)
        return cls(shape, (0,) * len(shape), shape, 1, counted)

    @classmethod
    def rows(cls, shape: tuple[int, ...], rank: int, ranks: int, counted: bool) -> Placement:
        """One rank's block, if the ranks divide the first dimension."""
        start, stop = dtensor.row_bounds(shape[0], ranks)[rank : rank + 2]
        return cls(
            shape, (start, *[0] * len(shape[1:])), (stop - start, *shape[1:]), ranks, counted
        )

    @property
    def region(self) -> tuple[slice, ...]:
        """The block, as an index into the whole tensor."""
        return tuple(slice(o, o + n) for o, n in zip(self.offsets, self.sizes, strict=True))

    @property
    def first_index(self) -> int:
        """The position of the block's first element in the flattened whole tensor."""
        steps = layout.contiguous(self.shape)
        return sum(offset * step for offset, step in zip(self.offsets, steps, strict=True))

    def kept(self, dims: tuple[int, ...]) -> Placement:
        """The placement of a value that varies only along `dims`, with size 1 in the others."""

        def only(numbers: tuple[int, ...], other: int) -> tuple[int, ...]:
            return tuple(n if dim in dims else other for dim, n in enumerate(numbers))

        shape, offsets, sizes = only(self.shape, 1), only(self.offsets, 0), only(self.sizes, 1)
        return self._replace(shape=shape, offsets=offsets, sizes=sizes)
