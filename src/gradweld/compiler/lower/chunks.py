"""The table of chunks that compiled kernels walk, so that one launch serves all tensors.

A chunk is a block of `lines` runs of `length` consecutive elements of one tensor. A row of the
table is one chunk, in 64-bit integers.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from gradweld.compiler.plan.kernel import Kernel

LINES = 0
LENGTH = 1
# In elements: where the first line starts, and how far apart the lines are.
OFFSET = 2
PITCH = 3
# The address of the tensor's scalars, which are fp64.
SCALARS = 4
# The first element's position in the whole tensor, and its steps by line and by element.
INDEX = 5
INDEX_PER_LINE = 6
INDEX_PER_ELEMENT = 7
# The same for the first element's block, in streams that have one entry for each block.
BLOCK = 8
BLOCKS_PER_LINE = 9
_FIXED = 10


@dataclass(frozen=True)
class Walk:
    """A kernel, and how its small arrays lie against the lines.

    The small arrays are fp64: the unit operands, and then one array of partial results for each
    reduction. `along` says for each whether it has an entry for every element of a line, or one
    for the whole line.
    """

    kernel: Kernel
    along: tuple[bool, ...]

    def stream(self, number: int) -> int:
        """The column that holds this stream's place in the table of pointers."""
        return _FIXED + number

    def small(self, number: int) -> int:
        """The column of a small array's address. The next holds its step by line, in entries."""
        return self.stream(len(self.kernel.streams)) + 2 * number

    @property
    def addresses(self) -> list[int]:
        """The columns that point to fp64 values."""
        return [SCALARS, *map(self.small, range(len(self.along)))]

    @property
    def columns(self) -> int:
        return self.small(len(self.along))


def located(table: npt.NDArray[np.int64], walk: Walk, values: int) -> npt.NDArray[np.int64]:
    """A copy of a table, with its positions among the fp64 array at `values` made addresses."""
    table = table.copy()
    table[:, walk.addresses] = values + 8 * table[:, walk.addresses]
    return table
