"""Running commands in plain torch, on any device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from gradweld.execute.buffers import Buffers
from gradweld.lower import reference
from gradweld.plan.kernel import Kernel
from gradweld.program.commands import Call, Copy, Export, Op, Operands, Slot, Sweep
from gradweld.program.values import identity
from gradweld.tensors import dtensor, layout

Step = Callable[[], Any]

# Small tensors are joined up to this many elements. On the CPU the temporaries then stay in the
# cache, and elsewhere there are few launches.
_JOINED_ON_CPU, _JOINED_ELSEWHERE = 2**16, 2**24


def op(op: Op, values: torch.Tensor) -> Step:
    """One op of a `Scalars` command."""
    out, args = values[op.out.range], [values[arg.range] for arg in op.args]
    if op.name == "copy":
        return partial(out.copy_, *args)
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
    # Checking the bounds would wait for the device.
    options = {"offsets": torch.from_numpy(op.bounds).to(values.device), "unsafe": True}
    reduce = partial(torch.segment_reduce, reduce=op.name, initial=identity(op.name), **options)
    return lambda: out.copy_(reduce(values.index_select(0, sources)))


def sweep(command: Sweep, buffers: Buffers) -> None:
    kernel, values = command.kernel, buffers.values
    members = [
        member
        for member in command.members
        if buffers.may_hold(member.active)
        and buffers.may_hold(member.scalars)
        and member.format.numel
    ]
    if not command.joins:
        for member in members:
            results, _ = reference.run(kernel, _operands(kernel, member, buffers))
            for start, result in zip(member.results, results, strict=True):
                values[start : start + result.numel()] = result.reshape(-1)
        return
    limit = _JOINED_ON_CPU if command.device.type == "cpu" else _JOINED_ELSEWHERE
    # Which scalars differ between tensors is known only if they are on the host.
    for bucket in _buckets(members, limit if buffers.on_host.all() else 0):
        _run_joined(kernel, bucket, buffers)


def _buckets(members: Sequence[Operands], limit: int) -> Iterator[list[Operands]]:
    bucket, size = list[Operands](), 0
    for member in members:
        if bucket and size + member.format.numel > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(member)
        size += member.format.numel
    if bucket:
        yield bucket


def _run_joined(kernel: Kernel, members: Sequence[Operands], buffers: Buffers) -> None:
    """Runs the kernel once, on each stream's tensors joined into one vector."""
    columns = zip(*(member.places for member in members), strict=True)
    streams = [[buffers.tensors[place] for place in column] for column in columns]
    if len(members) == 1:
        operands = _operands(kernel, members[0], buffers)
    else:
        rows = buffers.host[np.add.outer([m.scalars for m in members], range(kernel.scalars))]
        same = (rows == rows[0]).all(0)
        scalars = [c[0] if s else c for c, s in zip(torch.from_numpy(rows).T, same, strict=True)]
        lengths = [member.format.numel for member in members]
        firsts = [m.format.placement.first_index for m in members] if kernel.uses("index") else []
        joined = list(map(_flatten_dense_tensors, streams))
        size, device = sum(lengths), members[0].format.device
        operands = reference.Operands(
            joined, scalars, (), (size,), (slice(0, size),), device, lengths, firsts
        )
    results, _ = reference.run(kernel, operands)
    for stream, _ in kernel.stores if len(members) > 1 else ():
        parts = _unflatten_dense_tensors(operands.streams[stream], streams[stream])  # type: ignore[no-untyped-call]
        _copy_all(streams[stream], parts)
    for n, result in enumerate(results):
        if len(members) == 1:
            buffers.values[members[0].results[n]] = result.reshape(())
        else:
            buffers.host[[member.results[n] for member in members]] = result.cpu().numpy()


def call(command: Call, buffers: Buffers, weights: Sequence[torch.Tensor]) -> None:
    """One parameter at a time, which keeps the gathered temporaries few."""
    function, options, dtype = command.call
    for i, member in enumerate(command.members):
        if not (buffers.may_hold(member.active) and buffers.may_hold(command.gates[i])):
            continue
        weight, format = weights[member.number], member.format
        _, parts = reference.run(command.kernel, _operands(command.kernel, member, buffers))
        wholes = (dtensor.whole(dtensor.like(weight, part.contiguous())) for part in parts)
        args = [next(wholes) if at < 0 else buffers.read(at) for at in command.arguments[i]]
        with torch.autocast(format.device.type, enabled=False):
            result = function(*args, *options)
        assert result.shape == format.placement.shape
        own = layout.copy_as(result[format.placement.region], format.strides, dtype)
        buffers.put(command.targets[i], own)


def export(command: Export, buffers: Buffers) -> None:
    for member, gate in zip(command.members, command.gates, strict=True):
        if buffers.may_hold(member.active) and buffers.read(gate):
            _, parts = reference.run(command.kernel, _operands(command.kernel, member, buffers))
            named = zip(command.names, parts, strict=True)
            buffers.exports += [(member.number, name, part) for name, part in named]


def copy(command: Copy, buffers: Buffers) -> None:
    tensors, (sources, targets, active, strides) = buffers.tensors, command
    if isinstance(targets, Slot):
        assert not isinstance(sources, Slot)
        flat = [tensors[place].reshape(-1) for place in sources]
        parts = buffers.values[targets.range].split([len(each) for each in flat])  # type: ignore[no-untyped-call]
        torch._foreach_copy_(parts, flat)
        return
    if isinstance(sources, Slot):
        shapes = [tensors[place] for place in targets]
        given = _unflatten_dense_tensors(buffers.values[sources.range], shapes)  # type: ignore[no-untyped-call]
    else:
        given = [tensors[place] for place in sources]
    chosen = [i for i, position in enumerate(active) if buffers.may_hold(position)]
    if strides:
        for i in chosen:
            buffers.put(targets[i], layout.copy_as(given[i], strides[i]))
    elif chosen:
        _copy_all([tensors[targets[i]] for i in chosen], [given[i] for i in chosen])


def _copy_all(targets: list[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    # `_foreach_copy_` cannot write to a view that is negated lazily.
    if any(map(torch.Tensor.is_neg, targets)):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    else:
        torch._foreach_copy_(targets, list(sources))


def _operands(kernel: Kernel, member: Operands, buffers: Buffers) -> reference.Operands:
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
