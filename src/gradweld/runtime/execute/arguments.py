"""Computing the arguments of a call that have their parameter's shape."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import numpy as np
import torch

from gradweld.compiler.lower import chunks, reference
from gradweld.runtime.execute import eager
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.execute.triton import TritonSweep
from gradweld.runtime.program import tiles
from gradweld.runtime.program.commands import CallMember, Slot, Sweep


class Arguments:
    """Computes this rank's part of the arguments, a few parameters at a time to save memory.

    The arguments are 0 in a step that a device skips, since a decomposition must not see NaN.
    """

    def __init__(self, buffers: Buffers, members: int) -> None:
        self._buffers = buffers
        # By the members' places. Batches change with the set of gradients, so not all are kept.
        self._compiled: dict[tuple[int, ...], eager.Step] = {}
        self._room = 2 * members

    def __call__(self, members: Sequence[CallMember]) -> list[list[torch.Tensor]]:
        found: list[list[torch.Tensor]] = []
        for _, group in itertools.groupby(members, _form):
            alike = list(group)
            found += map(self._in_torch, alike) if alike[0].backend == "torch" else self._run(alike)
        return found

    def _in_torch(self, member: CallMember) -> list[torch.Tensor]:
        buffers, kernel = self._buffers, member.kernel
        parts = reference.run(kernel, eager.operands(kernel, member.operands, buffers))[1]
        if buffers.on_host[member.gate]:
            return parts
        closed = buffers.values[member.gate] == 0
        return [part.masked_fill(closed, 0) for part in parts]

    def _run(self, members: Sequence[CallMember]) -> list[list[torch.Tensor]]:
        """One launch, which fills one stack for each argument."""
        kernel, format = members[0].kernel, members[0].operands.format
        if (key := tuple(member.place for member in members)) not in self._compiled:
            if len(self._compiled) >= self._room:
                del self._compiled[next(iter(self._compiled))]
            self._compiled[key] = self._compile(members)
        sizes, strides = (len(members), *format.placement.sizes), (format.numel, *format.strides)
        columns = []
        for stream, _ in kernel.stores:
            stack = torch.empty_strided(sizes, strides, dtype=kernel.real, device=format.device)
            columns.append(parts := stack.unbind())
            for member, part in zip(members, parts, strict=True):
                self._buffers.pointers[member.operands.places[stream]] = part.data_ptr()
        self._compiled[key]()
        return list(map(list, zip(*columns, strict=True)))

    def _compile(self, members: Sequence[CallMember]) -> eager.Step:
        kernel, backend = members[0].kernel, members[0].backend
        walk, operands = tiles.walk_of(kernel, None), [member.operands for member in members]
        table, owners, _ = tiles.flat(walk, tiles.CUTS[backend], [o.format for o in operands])
        table[:, chunks.SCALARS] = np.array([each.scalars for each in operands])[owners]
        table[:, walk.stream(0) : walk.small(0)] = np.array([o.places for o in operands])[owners]
        reads = [Slot(each.scalars, kernel.scalars) for each in operands]
        sweep = Sweep(kernel, backend, operands[0].format.device, walk, table, reads)
        if backend == "triton":
            return TritonSweep(sweep, self._buffers)
        # Imported here, so that the torch back end works where llvmlite does not.
        from gradweld.runtime.execute.native import Stretch

        return Stretch([sweep], self._buffers)


def _form(member: CallMember) -> Hashable:
    format = member.operands.format
    return member.backend, format.placement.sizes, format.strides
