"""Running a `Call`: gathering its arguments, batching equal matrices, and keeping its results."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from gradweld.compiler import views
from gradweld.compiler.ir.call import Task, View
from gradweld.compiler.plan.formats import floor_of
from gradweld.compiler.plan.passes import real_type
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor, layout
from gradweld.params.param import ParamFormat, TrainedParam
from gradweld.runtime.execute import stacked
from gradweld.runtime.execute.arguments import Arguments
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.program.commands import Call, CallMember, ShapedStore, Store

# The most elements in one argument of a batch, unless a single matrix has more. This bounds a
# call's scratch memory. A CPU is faster with a batch that stays in its cache.
_ON_CPU, _ON_DEVICE = 2**18, 2**26


class _Job(NamedTuple):
    """One piece of one parameter."""

    name: str
    piece: views.Piece
    arguments: list[Any]
    # For each argument, whether nothing else holds it, so that the function may change it.
    owned: list[bool]


class Calls:
    # Whether new state goes to other ranks, even if it is not sharded.
    _sends_state = False

    def __init__(self, command: Call, buffers: Buffers, params: Sequence[TrainedParam]) -> None:
        self._call, self._members, _ = command
        self._buffers = buffers
        self._params = params
        self._arguments = Arguments(buffers, len(command.members))
        self._function = stacked.StackedFunction(self._call)

    def __call__(self) -> None:
        (self._run_jointly if self._call.joint else self._run_all)(self._taking_part())

    def _taking_part(self) -> list[CallMember]:
        may_hold = self._buffers.may_hold
        return [m for m in self._members if may_hold(m.operands.active) and may_hold(m.gate)]

    def _matrices(self, member: CallMember) -> tuple[View, tuple[int, ...]]:
        """The view and the shape of the tensor that the function works on."""
        return self._call.view, member.operands.format.placement.shape

    def _run_all(self, members: Sequence[CallMember]) -> None:
        alike: dict[Hashable, list[CallMember]] = {}
        for member in members:
            format = member.operands.format
            numbers = [self._buffers.read(s.at) for s in member.sources if s.kind == "number"]
            key = self._matrices(member), real_type(format.dtype), format.device, *numbers
            alike.setdefault(key, []).append(member)
        for each in alike.values():
            device = each[0].operands.format.device
            count = max(1, batch_limit(device) // max(self._largest(each[0]), 1))
            with torch.autocast(device.type, enabled=False):
                for start in range(0, len(each), count):
                    self._run(each[start : start + count])

    def _largest(self, member: CallMember) -> int:
        format = member.operands.format
        states = (format.specs[s.detail.key].placement for s in member.sources if s.kind == "state")
        return max(math.prod(each.shape) for each in (format.placement, *states))

    def _run(self, members: Sequence[CallMember]) -> None:
        """For parameters of one shape, which have the same numbers among their arguments."""
        if 0 in self._matrices(members[0])[1]:
            for member in members:
                self._keep_nothing(member)
            return
        jobs = list(map(self._jobs, members, self._tensors(members)))
        limit = batch_limit(members[0].operands.format.device)
        types = self._final_types(members[0])
        by_piece = [self._batch(alike, limit, types) for alike in zip(*jobs, strict=True)]
        for member, results in zip(members, zip(*by_piece, strict=True), strict=True):
            self._keep(member, results)

    def _final_types(self, member: CallMember) -> dict[int, torch.dtype]:
        """For the results that only kernels read, and that need not be joined from pieces."""
        if self._matrices(member)[0].cuts:
            return {}
        real = real_type(member.operands.format.dtype)
        types = {number: dtype or real for (number, dtype), _ in member.tensors}
        return {number: dtype for number, dtype in types.items() if number not in member.kept}

    def _jobs(self, member: CallMember, tensors: Sequence[torch.Tensor]) -> list[_Job]:
        buffers, (view, shape) = self._buffers, self._matrices(member)
        pieces = views.pieces(view, shape)
        columns: list[Sequence[Any]] = []
        for kind, at, detail in member.sources:
            if kind == "number":
                columns.append([buffers.read(at)] * len(pieces))
            elif kind == "tensor":
                columns.append(views.split(view, tensors[at]))
            elif kind == "state":
                columns.append(
                    views.unpack(detail.shaped, shape, self._state(member, detail.key, at))
                )
            else:
                columns.append([results[detail] for results in buffers.tensors[at]])
        name = self._params[member.operands.number].name
        owned = [s.kind == "tensor" and member.backend != "torch" for s in member.sources]
        return [_Job(name, p, [c[i] for c in columns], owned) for i, p in enumerate(pieces)]

    def _state(self, member: CallMember, key: str, place: int) -> torch.Tensor:
        """All of a state tensor that has a shape of its own."""
        if member.operands.format.specs[key].placement.parts == 1:
            return self._buffers.tensors[place]  # type: ignore[no-any-return]
        return dtensor.whole(self._params[member.operands.number].state[key])

    def _tensors(self, members: Sequence[CallMember]) -> list[list[torch.Tensor]]:
        """For each member, the arguments that a kernel computes, gathered from all ranks."""

        def whole(member: CallMember, parts: list[torch.Tensor]) -> list[torch.Tensor]:
            if not member.operands.format.is_distributed:
                return parts
            weight = self._params[member.operands.number].distributed
            return [dtensor.whole(dtensor.like(weight, part.contiguous())) for part in parts]

        return list(map(whole, members, self._arguments(members)))

    def _batch(
        self, jobs: Sequence[_Job], limit: int, types: Mapping[int, torch.dtype]
    ) -> list[list[Any]]:
        """The results for each of these equal pieces."""
        count, shape = jobs[0].piece
        size, total = max(1, limit // math.prod(shape)), count * len(jobs)
        names = [job.name for job in jobs for _ in range(count)]
        parts = []
        # Only a single stack of many matrices is ever larger than the limit.
        for start in range(0, total, size):
            own, given = slice(start, start + size), [job.arguments for job in jobs]
            if total > size:
                given = [stacked.rows(each, own) for each in given]
            arguments = partial(stacked.joined, given)
            if self._function.runs_once:
                owned = list(map(all, zip(*(job.owned for job in jobs), strict=True)))
                arguments = partial(stacked.joined, given, owned)
            parts.append(self._function(arguments, names[own]))
        results = parts[0] if len(parts) == 1 else stacked.joined(parts)
        # One conversion for the batch saves one for each parameter.
        for number, dtype in types.items():
            if isinstance(results[number], torch.Tensor):
                results[number] = results[number].to(dtype, memory_format=torch.contiguous_format)
        return [stacked.rows(results, slice(i, i + count)) for i in range(0, total, count)]

    def _keep(self, member: CallMember, by_piece: Sequence[list[Any]]) -> None:
        """Checks the results' shapes now, since the write must not fail."""
        buffers, format = self._buffers, member.operands.format
        (view, shape), name = self._matrices(member), self._call.name
        owner = self._params[member.operands.number].name
        for store in member.stores:
            assert store.state.shaped is not None
            spec = format.specs[store.state.key]
            is_sent = self._sends_state or spec.placement.parts > 1
            state = buffers.tensors[store.target]
            state = state.new_empty(spec.placement.shape) if is_sent else state
            targets = views.unpack(store.state.shaped, shape, state)
            for target, results in zip(targets, by_piece, strict=True):
                if _shapes(results[store.result]) != _shapes(target):
                    raise RecipeError(
                        f"{store.state.key} of {owner} is {_shapes(target)}, but {name} gives "
                        f"{_shapes(results[store.result])} for it. Compute it inside a call"
                    )
            if is_sent:
                found = stacked.tensors_in([results[store.result] for results in by_piece])
                for target, value in zip(stacked.tensors_in(targets), found, strict=True):
                    target.copy_(value)
                self._put_state(member, store, state)
        for (number, dtype), place in member.tensors:
            stacks = [results[number] for results in by_piece]
            for stack, piece in zip(stacks, views.pieces(view, shape), strict=True):
                if not views.broadcasts(stack, piece):
                    raise RecipeError(
                        f"a value of shape {_shapes(stack)} from {name} is used elementwise with "
                        f"{owner}, whose matrices are {piece.shape}. Do that inside a call"
                    )
            dtype = dtype or real_type(format.dtype)
            if not (view.cuts or self._call.joint) and _is_ready(stacks[0], shape, format, dtype):
                whole = stacks[0].view(shape)
            else:
                whole = torch.empty(shape, dtype=dtype, device=format.device)
                views.join(view, stacks, whole)
            self._put_whole(member, place, whole)
        buffers.tensors[member.place] = [
            {n: results[n] for n in member.kept} for results in by_piece
        ]

    def _put_state(self, member: CallMember, store: ShapedStore, state: torch.Tensor) -> None:
        region = member.operands.format.specs[store.state.key].placement.region
        self._buffers.tensors[store.ready] = state[region].clone()

    def _put_whole(self, member: CallMember, place: int, whole: torch.Tensor) -> None:
        format = member.operands.format
        if format.placement.parts > 1:
            # A view would keep the whole result alive.
            whole = layout.copy_as(whole[format.placement.region], format.strides)
        self._put_part(member, place, whole)

    def _put_part(self, member: CallMember, place: int, part: torch.Tensor) -> None:
        format = member.operands.format
        part = part.to(format.device)
        fits = layout.lies_as(part, format.strides)
        self._buffers.put(place, part if fits else layout.copy_as(part, format.strides))

    def _keep_nothing(self, member: CallMember) -> None:
        """An empty parameter has nothing to call the function on, and its state stays as it is."""
        format = member.operands.format
        for (_, dtype), place in member.tensors:
            dtype = dtype or real_type(format.dtype)
            self._buffers.put(
                place, torch.empty(format.placement.sizes, dtype=dtype, device=format.device)
            )

    def _run_jointly(self, members: Sequence[CallMember]) -> None:
        # The function keeps state of its own, so it must not run in a step that a device skips.
        members = [member for member in members if self._buffers.read(member.gate)]
        active = [m for m in self._members if self._buffers.may_hold(m.operands.active)]
        given = {}
        for member in members:
            (job,) = self._jobs(member, *self._tensors([member]))
            values = stacked.rows(job.arguments, 0)
            given[member.operands.number] = stacked.filled(member.arguments, values)
        numbers = dict.fromkeys(member.operands.number for member in self._members)
        tasks = [Task(self._params[number], given.get(number)) for number in numbers]
        results = self._call.function(tasks) if given else {}
        for member in active:
            param = self._params[member.operands.number]
            result = results.get(param, param.local.new_zeros(()))
            self._keep(member, [[result[None]]])


def store(command: Store, buffers: Buffers) -> None:
    for (gate, shape, each), active in zip(*command, strict=True):
        if 0 in shape or not (buffers.may_hold(active) and buffers.may_hold(gate)):
            continue
        if (ready := buffers.tensors[each.ready]) is not None:
            _write(ready, buffers.tensors[each.target])
            continue
        assert each.state.shaped is not None
        targets = views.unpack(each.state.shaped, shape, buffers.tensors[each.target])
        found = [results[each.result] for results in buffers.tensors[each.source]]
        for target, value in zip(*map(stacked.tensors_in, (targets, found)), strict=True):
            if buffers.on_host[gate]:
                _write(value, target)
            else:
                torch.where(buffers.values[gate] != 0, value.to(target.dtype), target, out=target)


def _write(value: torch.Tensor, state: torch.Tensor) -> None:
    """Keeps decaying state off the subnormal numbers, which slow a CPU's products severalfold.

    To add the floor takes fewer passes than to clamp, and changes no number above 2^25 times it.
    """
    if state.is_cpu:
        value = value.to(state)
        torch.add(value, value.sign(), alpha=floor_of(state.dtype), out=state)
    else:
        state.copy_(value)


def _is_ready(
    result: torch.Tensor, shape: tuple[int, ...], format: ParamFormat, dtype: torch.dtype
) -> bool:
    """Whether a kernel can read a result's own memory as the whole tensor."""
    return (
        type(result) is torch.Tensor
        and (result.dtype, result.device, result.layout) == (dtype, format.device, torch.strided)
        and result.numel() == math.prod(shape)
        and result.is_contiguous()
        and not layout.outruns_storage(result)
    )


def batch_limit(device: torch.device) -> int:
    return _ON_CPU if device.type == "cpu" else _ON_DEVICE


def _shapes(stacks: Any) -> Any:
    return [*map(_shapes, stacks)] if isinstance(stacks, list) else tuple(stacks.shape[1:])
