"""Cutting tensors into the chunks of a compiled kernel's table.

The cut depends on shapes alone. Each chunk has its own cells for partial results, which are
folded in a fixed order, so a reduction is the same for any number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradweld.compiler.ir.node import BLOCK
from gradweld.compiler.lower import chunks
from gradweld.compiler.lower.chunks import Walk
from gradweld.compiler.plan import formats
from gradweld.compiler.plan.kernel import Kernel
from gradweld.interop.tensors import layout
from gradweld.params.param import ParamFormat
from gradweld.runtime.program.commands import Index

# Below this many elements a chunk, the table would be about as large as the tensor.
_SMALLEST_CHUNK = 64


class Cut(NamedTuple):
    """How large a back end likes its chunks."""

    elements: int
    # A reduction across lines keeps one cell for each element of a line, so its chunks have at
    # most this length, and at least this many lines.
    across_length: int
    across_lines: int


CUTS = {
    # Many short lines keep the cells of a reduction few, and in the first-level cache.
    "llvm": Cut(32768, across_length=4096, across_lines=256),
    # A warp or two walk a chunk's lines in turn, and it takes thousands of warps to fill a GPU.
    "triton": Cut(8192, across_length=256, across_lines=64),
}


class Axis(NamedTuple):
    """Dimensions that are next to each other in memory, and that a kernel need not tell apart."""

    size: int
    # For each of the kernel's small arrays, whether it varies along this axis.
    kept: tuple[bool, ...]
    index_step: int


def axes_of(kernel: Kernel, format: ParamFormat) -> list[Axis]:
    """At least two axes, the slowest first. Lines run along the last."""
    logical, indexed = layout.contiguous(format.placement.shape), kernel.uses("index")
    sizes = format.placement.sizes
    rows, length = formats.rows_of(sizes)
    part_of_rows = bool(kernel.blocked) and length % BLOCK > 0
    axes: list[Axis] = []
    for dim in layout.memory_order(format.strides):
        axis = Axis(sizes[dim], tuple(dim in e for e in kernel.extents), logical[dim])
        if axis.size == 1:
            continue
        # Blocks start anew in each row, unless rows are made of whole blocks.
        new_row = len(axes) == 1 and part_of_rows and dim > 0 and axes[0].size == rows
        if axes and axes[-1].kept == axis.kept and not (new_row and rows > 1):
            if not indexed or axes[-1].index_step == axis.index_step * axis.size:
                axis = axis._replace(size=axis.size * axes.pop().size)
        axes.append(axis)
    return [Axis(1, (False,) * len(kernel.extents), 0)] * (2 - len(axes)) + axes


def keeps_blocks(axes: Sequence[Axis], format: ParamFormat) -> bool:
    """Whether each line starts where a block of int8 state does."""
    length = formats.rows_of(format.placement.sizes)[1]
    lined_up = axes[-1].size == length or axes[-1].size % BLOCK == length % BLOCK == 0
    return lined_up and format.is_contiguous


def worth_tiling(axes: Sequence[Axis]) -> bool:
    block = axes[-2].size * axes[-1].size
    return block >= _SMALLEST_CHUNK or math.prod(axis.size for axis in axes) <= 2**16


def walk_of(kernel: Kernel, shaped: ParamFormat | None) -> Walk:
    """For tensors of the format `shaped`, or with None, for any that are one run of elements."""
    if shaped is None:
        return Walk(kernel, (False,) * len(kernel.extents))
    return Walk(kernel, axes_of(kernel, shaped)[-1].kept)


class Tiling(NamedTuple):
    # The chunks. The columns of scalars and streams are still empty, and each small array's column
    # counts entries from that array's start.
    table: Index
    # The tensor of each chunk.
    owners: Index
    # For each reduction, and each of its cells: the entry of the result that the cell is part of.
    # The entries are those of each tensor in turn, in the order of its memory.
    cells: list[Index]


def flat(walk: Walk, cut: Cut, tensors: Sequence[ParamFormat]) -> Tiling:
    """Cuts tensors of any shapes, each as one run of elements."""
    known = {f: (f.numel, f.placement.first_index) for f in set(tensors)}
    lengths, firsts = np.array([known[format] for format in tensors], np.int64).T
    counts = -(-lengths // cut.elements)
    owners = np.repeat(np.arange(len(tensors)), counts)
    numbers = np.arange(len(owners))
    offsets = (numbers - (np.cumsum(counts) - counts)[owners]) * cut.elements

    table = np.zeros((len(owners), walk.columns), np.int64)
    table[:, chunks.LINES] = 1
    table[:, chunks.LENGTH] = np.minimum(lengths[owners] - offsets, cut.elements)
    table[:, chunks.OFFSET] = offsets
    table[:, chunks.INDEX] = firsts[owners] + offsets
    table[:, chunks.INDEX_PER_ELEMENT] = 1
    table[:, chunks.BLOCK] = offsets // BLOCK
    for n in range(len(walk.along)):
        table[:, walk.small(n)] = numbers
    return Tiling(table, owners, [owners] * len(walk.along))


def shaped(walk: Walk, cut: Cut, tensors: Sequence[ParamFormat]) -> Tiling:
    """Cuts tensors of one shape and layout into blocks of lines."""
    format, count, units = tensors[0], len(tensors), len(walk.kernel.units)
    axes = axes_of(walk.kernel, format)
    sizes = np.array([axis.size for axis in axes])
    across = any(walk.along[units:])
    length = min(axes[-1].size, cut.across_length if across else cut.elements)
    lines = max(cut.elements // length, cut.across_lines if across else 1)
    block = np.array([*[1] * (len(axes) - 2), lines, length])
    grid = -(-sizes // block)
    owners, *rest = np.indices((count, *grid)).reshape(len(axes) + 1, -1)
    tiles = np.stack(rest, axis=1)
    corners = tiles * block

    table = np.zeros((len(owners), walk.columns), np.int64)
    table[:, [chunks.LINES, chunks.LENGTH]] = np.minimum(sizes - corners, block)[:, -2:]
    table[:, chunks.OFFSET] = corners @ layout.contiguous(sizes.tolist())
    table[:, chunks.PITCH] = axes[-1].size
    table[:, chunks.INDEX] = format.placement.first_index + corners @ [a.index_step for a in axes]
    table[:, chunks.INDEX_PER_LINE] = axes[-2].index_step
    table[:, chunks.INDEX_PER_ELEMENT] = axes[-1].index_step
    row = formats.rows_of(format.placement.sizes)[1]
    for target, source in (chunks.BLOCK, chunks.OFFSET), (chunks.BLOCKS_PER_LINE, chunks.PITCH):
        rows, within = np.divmod(table[:, source], row)
        table[:, target] = rows * -(-row // BLOCK) + within // BLOCK

    cells = []
    for n in range(len(walk.along)):
        kept = np.array([axis.kept[n] for axis in axes])
        # Along an axis that is not kept, an operand has one entry and a reduction one a tile.
        shape = np.where(kept, sizes, 1 if n < units else grid).tolist()
        steps = layout.contiguous(shape)
        corner = np.where(kept, corners, 0 if n < units else tiles)
        table[:, walk.small(n)] = owners * math.prod(shape) + corner @ steps
        table[:, walk.small(n) + 1] = steps[-2] * kept[-2]
        if n >= units:
            result = [count, *np.where(kept, sizes, 1).tolist()]
            entries = np.arange(math.prod(result)).reshape(result)
            cells.append(np.broadcast_to(entries, (count, *shape)).ravel())
    return Tiling(table, owners, cells)
