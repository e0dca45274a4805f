"""Computing the arguments of a call that have their parameter's shape."""

from __future__ import annotations

import numpy as np
import torch

from gradweld.compiler.lower import chunks, reference
from gradweld.runtime.execute import eager
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.execute.stacks import Stack
from gradweld.runtime.execute.triton import TritonSweep
from gradweld.runtime.program import tiles
from gradweld.runtime.program.commands import CallMember, Slot, Sweep


def compute(stack: Stack, buffers: Buffers) -> list[torch.Tensor]:
    """This rank's part of each argument, as a new tensor of the stack.

    The arguments are 0 in a step that is skipped, since a decomposition must not see NaN.
    """
    if not stack.inputs or stack.inputs[0].state:
        return []
    if stack.first.backend == "torch":
        each = [_in_torch(member, buffers) for member in stack.members]
        return list(map(torch.stack, zip(*each, strict=True)))
    kernel, format = stack.first.kernel, stack.format
    if stack.launch is None:
        stack.launch = _compiled(stack, buffers)
    sizes, strides = (stack.count, *format.placement.sizes), (format.numel, *format.strides)
    found = []
    for stream, _ in kernel.stores:
        found.append(torch.empty_strided(sizes, strides, dtype=kernel.real, device=format.device))
        buffers.point([member.operands.places[stream] for member in stack.members], found[-1])
    stack.launch()
    return found


def _in_torch(member: CallMember, buffers: Buffers) -> list[torch.Tensor]:
    parts = reference.run(member.kernel, eager.operands(member.kernel, member.operands, buffers))[1]
    if buffers.on_host[member.gate] and buffers.host[member.gate]:
        return parts
    closed = buffers.values[member.gate] == 0
    return [part.masked_fill(closed, 0) for part in parts]


def _compiled(stack: Stack, buffers: Buffers) -> eager.Step:
    """One launch, which fills all the arguments."""
    kernel, backend = stack.first.kernel, stack.first.backend
    walk, operands = tiles.walk_of(kernel, None), [member.operands for member in stack.members]
    table, owners, _ = tiles.flat(walk, tiles.CUTS[backend], [o.format for o in operands])
    table[:, chunks.SCALARS] = np.array([each.scalars for each in operands])[owners]
    table[:, walk.stream(0) : walk.small(0)] = np.array([o.places for o in operands])[owners]
    reads = [Slot(each.scalars, kernel.scalars) for each in operands]
    return launch_of(Sweep(kernel, backend, operands[0].format.device, walk, table, reads), buffers)


def launch_of(sweep: Sweep, buffers: Buffers) -> eager.Step:
    """Runs one compiled sweep by itself."""
    if sweep.backend == "triton":
        return TritonSweep(sweep, buffers)
    # Imported here, so that the torch back end works where llvmlite does not.
    from gradweld.runtime.execute.native import Stretch

    return Stretch([sweep], buffers)
