"""Cutting tensors into the chunks of a compiled kernel's table.

The cut depends on shapes alone. Each chunk has its own cells for partial results, which are
folded in a fixed order, so a reduction is the same for any number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from gradweld.ir.node import BLOCK
from gradweld.launch import layout
from gradweld.launch.item import Item
from gradweld.launch.job import Job
from gradweld.launch.layout import Strides
from gradweld.launch.spaces import Array
from gradweld.lower import chunks
from gradweld.lower.chunks import Walk
from gradweld.plan import formats
from gradweld.plan.kernel import Kernel

Table = npt.NDArray[np.int64]

# Below this many elements a chunk, the table would be about as large as the tensor.
_SMALLEST_CHUNK = 64


class Cut(NamedTuple):
    """How large a back end likes its chunks."""

    elements: int
    # A reduction across lines keeps one cell for each element of a line, so its chunks have at
    # most this length, and at least this many lines.
    across_length: int
    across_lines: int


class Axis(NamedTuple):
    """Dimensions that are next to each other in memory, and that a kernel need not tell apart."""

    size: int
    # For each of the kernel's small arrays, whether it varies along this axis.
    kept: tuple[bool, ...]
    index_step: int


def axes_of(kernel: Kernel, item: Item, strides: Strides) -> list[Axis]:
    """At least two axes, the slowest first. Lines run along the last."""
    logical, indexed = layout.contiguous(item.tensor.shape), kernel.uses("index")
    rows, length = formats.rows_of(tuple(item.local.shape))
    part_of_rows = bool(kernel.blocked) and length % BLOCK > 0
    axes: list[Axis] = []
    for dim in layout.memory_order(strides):
        part = item.region[dim]
        axis = Axis(part.stop - part.start, tuple(dim in e for e in kernel.extents), logical[dim])
        if axis.size == 1:
            continue
        # Blocks start anew in each row, unless rows are made of whole blocks.
        new_row = len(axes) == 1 and part_of_rows and dim > 0 and axes[0].size == rows
        if axes and axes[-1].kept == axis.kept and not (new_row and rows > 1):
            if not indexed or axes[-1].index_step == axis.index_step * axis.size:
                axis = axis._replace(size=axis.size * axes.pop().size)
        axes.append(axis)
    return [Axis(1, (False,) * len(kernel.extents), 0)] * (2 - len(axes)) + axes


def keeps_blocks(axes: Sequence[Axis], item: Item) -> bool:
    """Whether each line starts where a block of int8 state does."""
    length = formats.rows_of(tuple(item.local.shape))[1]
    lined_up = axes[-1].size == length or axes[-1].size % BLOCK == length % BLOCK == 0
    return lined_up and item.local.is_contiguous()


def worth_tiling(axes: Sequence[Axis]) -> bool:
    block = axes[-2].size * axes[-1].size
    return block >= _SMALLEST_CHUNK or math.prod(axis.size for axis in axes) <= 2**16


def walk_of(kernel: Kernel, item: Item, strides: Strides | None) -> Walk:
    if strides is None:
        return Walk(kernel, (False,) * len(kernel.extents))
    return Walk(kernel, axes_of(kernel, item, strides)[-1].kept)


@dataclass
class Tiling:
    """A job's rows of the table, and the partial results that they point to."""

    job: Job
    table: Table
    partials: list[Array]

    def fold(self) -> list[Array]:
        raise NotImplementedError


def tile(job: Job, walk: Walk, cut: Cut) -> Tiling:
    """Cuts the job's tensors into chunks."""
    return _Flat(job, walk, cut.elements) if job.batch.strides is None else _Shaped(job, walk, cut)


def _rows(job: Job, walk: Walk, owners: Table) -> Table:
    """Rows for chunks of the batch's tensors at `owners`, with what each tensor fixes."""
    table = np.zeros((len(owners), walk.columns), np.int64)
    row_bytes = job.scalars.shape[1] * 8
    table[:, chunks.SCALARS] = job.batch.space.address(job.scalars) + owners * row_bytes
    table[:, walk.stream(0) : walk.small(0)] = job.places[owners]
    if walk.kernel.uses("index"):
        table[:, chunks.INDEX] = np.array([_first_index(item) for item in job.batch.items])[owners]
    return table


def _first_index(item: Item) -> int:
    steps = layout.contiguous(item.tensor.shape)
    return sum(part.start * step for part, step in zip(item.region, steps, strict=True))


class _Flat(Tiling):
    def __init__(self, job: Job, walk: Walk, chunk: int) -> None:
        space, items = job.batch.space, job.batch.items
        lengths = np.array([math.prod(p.stop - p.start for p in item.region) for item in items])
        # An empty tensor gets a chunk too, so that it has a result.
        counts = np.maximum(-(-lengths // chunk), 1)
        starts = np.cumsum(counts) - counts
        self._segments = space.segmenter(counts)
        owners = np.repeat(np.arange(len(items)), counts)
        cells = np.arange(len(owners))
        offsets = (cells - starts[owners]) * chunk

        table = _rows(job, walk, owners)
        table[:, chunks.LINES] = 1
        table[:, chunks.LENGTH] = np.minimum(lengths[owners] - offsets, chunk)
        table[:, chunks.OFFSET] = offsets
        table[:, chunks.INDEX] += offsets
        table[:, chunks.INDEX_PER_ELEMENT] = 1
        table[:, chunks.BLOCK] = offsets // BLOCK
        partials = [space.empty((len(owners),), torch.float64) for _ in walk.along]
        for n, partial in enumerate(partials):
            table[:, walk.small(n)] = space.address(partial) + 8 * cells
        super().__init__(job, table, partials)

    def fold(self) -> list[Array]:
        pairs = zip(self.job.sweep.reductions, self.partials, strict=True)
        return [self._segments("max" if n.op == "max" else "sum", partial) for n, partial in pairs]


class _Shaped(Tiling):
    def __init__(self, job: Job, walk: Walk, cut: Cut) -> None:
        batch, kernel, units = job.batch, walk.kernel, len(walk.kernel.units)
        assert batch.strides is not None
        self._order = layout.memory_order(batch.strides)
        self._axes = axes = axes_of(kernel, batch.items[0], batch.strides)
        sizes = np.array([axis.size for axis in axes])
        across = any(walk.along[units:])
        length = min(axes[-1].size, cut.across_length if across else cut.elements)
        lines = max(cut.elements // length, cut.across_lines if across else 1)
        block = np.array([*[1] * (len(axes) - 2), lines, length])
        grid = -(-sizes // block)
        owners, *rest = np.indices((len(batch.items), *grid)).reshape(len(axes) + 1, -1)
        tiles = np.stack(rest, axis=1)
        corners = tiles * block

        table = _rows(job, walk, owners)
        table[:, [chunks.LINES, chunks.LENGTH]] = np.minimum(sizes - corners, block)[:, -2:]
        table[:, chunks.OFFSET] = corners @ layout.contiguous(sizes.tolist())
        table[:, chunks.PITCH] = axes[-1].size
        table[:, chunks.INDEX] += corners @ [axis.index_step for axis in axes]
        table[:, chunks.INDEX_PER_LINE] = axes[-2].index_step
        table[:, chunks.INDEX_PER_ELEMENT] = axes[-1].index_step
        row = formats.rows_of(tuple(batch.items[0].local.shape))[1]
        for target, source in (
            (chunks.BLOCK, chunks.OFFSET),
            (chunks.BLOCKS_PER_LINE, chunks.PITCH),
        ):
            rows, within = np.divmod(table[:, source], row)
            table[:, target] = rows * -(-row // BLOCK) + within // BLOCK

        partials = []
        for n in range(len(walk.along)):
            kept = np.array([axis.kept[n] for axis in axes])
            # Along an axis that is not kept, an operand has one entry and a reduction one a tile.
            shape = np.where(kept, sizes, 1 if n < units else grid).tolist()
            cells = np.where(kept, corners, 0 if n < units else tiles)
            if n >= units:
                partials.append(batch.space.empty((len(batch.items), *shape), torch.float64))
            array = job.units[n] if n < units else partials[-1]
            steps = layout.contiguous(shape)
            entries = owners * math.prod(shape) + cells @ steps
            table[:, walk.small(n)] = batch.space.address(array) + entries * array.itemsize
            table[:, walk.small(n) + 1] = steps[-2] * kept[-2]
        super().__init__(job, table, partials)

    def fold(self) -> list[Array]:
        batch, order, results = self.job.batch, self._order, []
        region, units = batch.items[0].region, len(self.job.units)
        for n, node in enumerate(self.job.sweep.reductions):
            axes = tuple(1 + i for i, axis in enumerate(self._axes) if not axis.kept[units + n])
            folded = batch.space.reduce(node.op, self.partials[n], axes)
            kept = node.extent or ()
            sizes = [region[d].stop - region[d].start if d in kept else 1 for d in order]
            stacked = folded.reshape(len(batch.items), *sizes)
            results.append(batch.space.permute(stacked, [0, *(1 + np.argsort(order)).tolist()]))
        return results
