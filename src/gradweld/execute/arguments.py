"""Computing the arguments of a call that have their parameter's shape."""

from __future__ import annotations

import torch

from gradweld.execute import eager
from gradweld.execute.buffers import Buffers
from gradweld.lower import chunks, reference
from gradweld.program import tiles
from gradweld.program.commands import CallMember, Sweep


class Arguments:
    """This rank's part of them, for one parameter at a time, so that few are held at once."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._compiled: dict[int, eager.Step] = {}

    def __call__(self, member: CallMember) -> list[torch.Tensor]:
        buffers, kernel, format = self._buffers, member.kernel, member.operands.format
        if not kernel.stores:
            return reference.run(kernel, eager.operands(kernel, member.operands, buffers))[1]
        if member.place not in self._compiled:
            self._compiled[member.place] = self._compile(member)
        parts = []
        for stream, _ in kernel.stores:
            part = torch.empty_strided(
                format.placement.sizes, format.strides, dtype=kernel.real, device=format.device
            )
            buffers.pointers[member.operands.places[stream]] = part.data_ptr()
            parts.append(part)
        self._compiled[member.place]()
        return parts

    def _compile(self, member: CallMember) -> eager.Step:
        # Imported here, so that the torch back end works where llvmlite does not.
        from gradweld.execute.native import Stretch

        walk, operands = tiles.walk_of(member.kernel, None), member.operands
        table = tiles.flat(walk, tiles.CUTS["llvm"], [operands.format]).table
        table[:, chunks.SCALARS] = operands.scalars
        table[:, walk.stream(0) : walk.small(0)] = operands.places
        sweep = Sweep(member.kernel, "llvm", operands.format.device, walk, table)
        return Stretch([sweep], self._buffers)
