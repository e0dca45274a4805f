"""Running commands in plain torch, on any device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from gradweld.compiler.lower import reference
from gradweld.compiler.plan.kernel import Kernel
from gradweld.interop import torch_private
from gradweld.interop.tensors import layout
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.program.commands import Copy, Export, Op, OperandPlaces, Slot
from gradweld.runtime.program.values import identity

Step = Callable[[], Any]


def op(op: Op, values: torch.Tensor) -> Step:
    """One op of a `Scalars` command."""
    out, args = values[op.out.range], [values[arg.range] for arg in op.args]
    if op.name == "copy":
        return partial(out.copy_, args[0])
    if op.name == "where":
        return lambda: torch.where(args[0] != 0, args[1], args[2], out=out)
    if op.sources is None:
        return partial(getattr(torch, op.name), *args, out=out)
    sources = torch.from_numpy(op.sources).to(values.device)
    if op.bounds is None:
        # Not with `out=`, which may not share memory with the input.
        return lambda: out.copy_(values.index_select(0, sources))
    if not len(sources):
        return partial(out.fill_, identity(op.name))
    bounds, start = torch.from_numpy(op.bounds).to(values.device), identity(op.name)
    # Unsafe, because checking the bounds would wait for the device.
    reduce = partial(
        torch.segment_reduce, reduce=op.name, offsets=bounds, initial=start, unsafe=True
    )
    return lambda: out.copy_(reduce(values.index_select(0, sources)))


def export(command: Export, buffers: Buffers) -> None:
    for member, gate in zip(command.members, command.gates, strict=True):
        if buffers.may_hold(member.active) and buffers.read(gate):
            _, parts = reference.run(command.kernel, operands(command.kernel, member, buffers))
            named = zip(command.names, parts, strict=True)
            buffers.exports += [(member.number, name, part) for name, part in named]


def copy(command: Copy, buffers: Buffers) -> None:
    tensors, (sources, targets, active, strides) = buffers.tensors, command
    if isinstance(targets, Slot):
        assert not isinstance(sources, Slot)
        # A copy from MPS converts on the device, which has no fp64.
        given = [tensors[at].cpu() if tensors[at].is_mps else tensors[at] for at in sources]
        copy_all(_views(buffers.values[targets.range], given), given)
        return
    if isinstance(sources, Slot):
        given = _views(buffers.values[sources.range], [tensors[place] for place in targets])
    else:
        given = [tensors[place] for place in sources]
    chosen = [i for i, position in enumerate(active) if buffers.may_hold(position)]
    if strides:
        for i in chosen:
            buffers.put(targets[i], layout.copy_as(given[i], strides[i]))
    elif chosen:
        copy_all([tensors[targets[i]] for i in chosen], [given[i] for i in chosen])


def _views(vector: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = torch.split(vector, [tensor.numel() for tensor in like])
    return list(map(torch.Tensor.view_as, parts, like))


def copy_all(targets: list[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    # `_foreach_copy_` cannot write to a view that is negated lazily.
    if any(map(torch.Tensor.is_neg, targets)):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    else:
        torch_private.foreach("copy_")(targets, list(sources))


def operands(kernel: Kernel, member: OperandPlaces, buffers: Buffers) -> reference.Operands:
    values, placement = buffers.values, member.format.placement
    shapes = [placement.kept(dims).sizes for dims in kernel.units]
    return reference.Operands(
        streams=[buffers.tensors[place] for place in member.places],
        scalars=values[member.scalars : member.scalars + kernel.scalars],
        units=[
            values[start : start + math.prod(shape)].view(shape)
            for start, shape in zip(member.units, shapes, strict=True)
        ],
        shape=placement.shape,
        region=placement.region,
        device=member.format.device,
        gate_unread=kernel.gated and not buffers.on_host[member.scalars],
    )
