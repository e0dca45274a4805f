"""A job: one pass over one batch, with the buffers that carry its small operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from gradweld.ir.node import Node
from gradweld.launch import layout
from gradweld.launch.batch import Batch
from gradweld.launch.spaces import Array
from gradweld.lower.reference import Operands
from gradweld.plan.kernel import Pass


class Job:
    def __init__(self, batch: Batch, sweep: Pass, starts: Mapping[str | Node, int]) -> None:
        """`starts` gives the place, in the run's list of tensors, of each stream's first."""
        self.batch = batch
        self.sweep = sweep
        count = len(batch.items)
        firsts = np.array([starts[stream] for stream in sweep.streams], np.int64)
        self.places = np.arange(count)[:, None] + firsts
        self.scalars = batch.space.empty((count, max(len(sweep.scalars), 1)), torch.float64)
        self.units = [self._unit_buffer(kept) for kept in sweep.kernel.units]

    def fill(self) -> None:
        batch = self.batch
        values = batch.evaluate(self.sweep.scalars)
        if values:
            batch.space.assign_columns(self.scalars, values)
        for buffer, node in zip(self.units, self.sweep.units, strict=True):
            region = kept_region(batch.items[0].region, node.extent or ())
            batch.space.assign(buffer, batch.value(node)[(..., *region)])

    def receive(self, results: Sequence[Array]) -> None:
        """Takes the kernel's reductions, each over this process's part of the tensors."""
        self.batch.values.update(zip(self.sweep.reductions, results, strict=True))

    def operands(self, index: int, tensors: Sequence[torch.Tensor]) -> Operands:
        """What the torch back end reads for the batch's tensor at `index`."""
        item = self.batch.items[index]
        return Operands(
            streams=[tensors[place] for place in self.places[index]],
            scalars=as_tensor(self.scalars[index]),
            units=[as_tensor(buffer[index]) for buffer in self.units],
            shape=tuple(item.tensor.shape),
            region=item.region,
            device=self.batch.device,
        )

    def _unit_buffer(self, kept: tuple[int, ...]) -> Array:
        # In the tensors' own order in memory, so that a kernel walks both alike.
        batch = self.batch
        assert batch.strides is not None
        order = layout.memory_order(batch.strides)
        region = kept_region(batch.items[0].region, kept)
        sizes = [region[dim].stop - region[dim].start for dim in order]
        buffer = batch.space.empty((len(batch.items), *sizes), self.sweep.kernel.real)
        return batch.space.permute(buffer, [0, *(1 + np.argsort(order)).tolist()])


def kept_region(region: tuple[slice, ...], kept: tuple[int, ...]) -> tuple[slice, ...]:
    """Where a shard lies in a value that varies only along `kept`."""
    return tuple(part if dim in kept else slice(0, 1) for dim, part in enumerate(region))


def as_tensor(array: Array) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else torch.from_numpy(array)
