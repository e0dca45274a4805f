"""Running a `Call`, a stack at a time: gathering its arguments, and keeping its results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from gradweld.compiler import views
from gradweld.compiler.ir.call import Task
from gradweld.compiler.plan.passes import real_type
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor, layout
from gradweld.params.param import ParamFormat, TrainedParam
from gradweld.runtime.execute import arguments, stacked
from gradweld.runtime.execute.buffers import Buffers, NewState
from gradweld.runtime.execute.stacks import Matrices, Planner, Stack, size_limit
from gradweld.runtime.program.commands import Call, CallMember

# For each piece of the view, the function's arguments or results for all of a stack's matrices.
ByPiece = list[list[Any]]


class _Kept(NamedTuple):
    """The results that later calls take. It stands at the place of each member."""

    places: list[int]
    by_piece: list[dict[int, Any]]


class Calls:
    def __init__(self, command: Call, buffers: Buffers, params: Sequence[TrainedParam]) -> None:
        self._call, self._members, _ = command
        self._buffers = buffers
        self._params = params
        self._function = stacked.StackedFunction(self._call)
        self._planner = Planner(self._members, buffers, params)

    def __call__(self) -> None:
        (self._run_jointly if self._call.joint else self._run_all)(self._planner.taking_part())

    def _matrices(self, member: CallMember) -> Matrices:
        return self._call.view, member.operands.format.placement.shape

    def _run_all(self, members: Sequence[CallMember]) -> None:
        for stack in self._planner.stacks(members, self._matrices):
            if 0 in stack.shape:
                self._keep_nothing(stack)
                continue
            with torch.autocast(stack.format.device.type, enabled=False):
                given = zip(stack.pieces, self._given(stack), strict=True)
                self._keep(stack, [self._apply(stack, piece, each) for piece, each in given])

    def _given(self, stack: Stack) -> ByPiece:
        """Contiguous tensors that nothing else holds, so that the function may change them."""
        columns: list[Sequence[Any]] = []
        tensors, view, shape = self._tensors(stack), stack.view, stack.shape
        for (kind, at, detail), places in zip(stack.first.sources, stack.sources, strict=True):
            if kind == "number":
                columns.append([self._buffers.read(at)] * len(stack.pieces))
            elif kind == "tensor":
                columns.append(views.split(view, tensors[at]))
            elif kind == "state":
                states = torch.stack(self._states(stack, detail.key, places))
                columns.append(views.unpack(detail.shaped, shape, states))
            else:
                columns.append(self._earlier(stack, places, detail))
        by_piece = zip(*columns, strict=True) if columns else [()] * len(stack.pieces)
        return [stacked.contiguous(list(each)) for each in by_piece]

    def _tensors(self, stack: Stack) -> list[torch.Tensor]:
        """The arguments that a kernel computes, gathered from all ranks."""
        parts = arguments.compute(stack, self._buffers)
        if not stack.format.is_distributed:
            return parts
        weights = [self._params[member.operands.number].distributed for member in stack.members]

        def whole(weight: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
            return dtensor.whole(dtensor.like(weight, part.contiguous()))

        return [torch.stack(list(map(whole, weights, each))) for each in parts]

    def _states(self, stack: Stack, key: str, places: Sequence[int]) -> list[torch.Tensor]:
        """All of each member's state tensor, which has a shape of its own."""
        if stack.format.specs[key].placement.parts == 1:
            return [self._buffers.tensors[place] for place in places]
        return [dtensor.whole(self._params[m.operands.number].state[key]) for m in stack.members]

    def _earlier(self, stack: Stack, places: list[int], number: int) -> list[Any]:
        """For each piece, a copy of one result of an earlier call."""
        kept: list[_Kept] = [self._buffers.tensors[place] for place in places]
        if kept[0].places == places:
            return stacked.joined([[each[number] for each in kept[0].by_piece]])

        def of_member(own: _Kept, place: int) -> list[Any]:
            row, pairs = own.places.index(place), zip(own.by_piece, stack.pieces, strict=True)
            return [
                stacked.rows([r[number]], slice(row * n, (row + 1) * n))[0] for r, (n, _) in pairs
            ]

        return stacked.joined(list(map(of_member, kept, places)))

    def _apply(self, stack: Stack, piece: views.Piece, given: list[Any]) -> list[Any]:
        size = max(1, size_limit(stack.format.device) // math.prod(piece.shape))
        names = [name for name in stack.names for _ in range(piece.matrices)]
        parts = []
        # Only a single parameter of many matrices is ever larger than the limit.
        for start in range(0, len(names), size):
            own = slice(start, start + size)
            part = given if len(names) <= size else stacked.rows(given, own)
            again = part.copy if self._function.runs_once else partial(stacked.joined, [part])
            parts.append(self._function(again, names[own]))
        return parts[0] if len(parts) == 1 else stacked.joined(parts)

    def _keep(self, stack: Stack, by_piece: ByPiece) -> None:
        """Checks the results' shapes now, since the write must not fail."""
        first = stack.first
        for number, store in enumerate(first.stores):
            state = self._state_from(stack, store.state, [each[store.result] for each in by_piece])
            self._put_state(stack, number, state)
        for ((number, dtype), _), places in zip(first.tensors, stack.results, strict=True):
            dtype = dtype or real_type(stack.format.dtype)
            whole = self._tensor_from(stack, dtype, [each[number] for each in by_piece])
            self._put_whole(stack, places, whole)
        kept = _Kept(stack.places, [{n: each[n] for n in first.kept} for each in by_piece])
        for place in stack.places:
            self._buffers.tensors[place] = kept

    def _state_from(self, stack: Stack, state: Any, found: list[Any]) -> torch.Tensor:
        for result, piece in zip(found, stack.pieces, strict=True):
            if _shapes(result) != (wanted := views.state_shapes(state.shaped, piece.shape)):
                raise RecipeError(
                    f"{state.key} of {stack.names[0]} is {wanted}, but {self._call.name} gives "
                    f"{_shapes(result)} for it. Compute it inside a call"
                )
        spec, device = stack.format.specs[state.key], stack.format.device
        parts = [
            t.reshape(stack.count, t.numel() // stack.count) for t in stacked.tensors_in(found)
        ]
        if len(parts) != 1:
            parts = [torch.cat(parts, 1) if parts else torch.empty(stack.count, 0)]
        return parts[0].to(device, spec.dtype).reshape(stack.count, *spec.placement.shape)

    def _tensor_from(self, stack: Stack, dtype: torch.dtype, found: list[Any]) -> torch.Tensor:
        for result, piece in zip(found, stack.pieces, strict=True):
            if not views.broadcasts(result, piece):
                raise RecipeError(
                    f"a value of shape {_shapes(result)} from {self._call.name} is used "
                    f"elementwise with {stack.names[0]}, whose matrices are {piece.shape}. Do that "
                    "inside a call"
                )
        shape, is_plain = (stack.count, *stack.shape), not (stack.view.cuts or self._call.joint)
        if is_plain and _is_ready(found[0], shape, stack.format, dtype):
            return found[0].view(shape)  # type: ignore[no-any-return]
        whole = torch.empty(shape, dtype=dtype, device=stack.format.device)
        return views.join(stack.view, found, whole)

    def _put_state(self, stack: Stack, number: int, state: torch.Tensor) -> None:
        placement = stack.format.specs[stack.first.stores[number].state.key].placement
        # A view would keep all of it alive.
        own = state if placement.parts == 1 else state[:, *placement.region].clone()
        self._buffers.new_states.append(NewState(stack.targets[number], stack.places, own))

    def _put_whole(self, stack: Stack, places: list[int], whole: torch.Tensor) -> None:
        if (placement := stack.format.placement).parts > 1:
            whole = whole[:, *placement.region].clone()
        self._put_parts(stack.format, places, whole)

    def _put_parts(self, format: ParamFormat, places: list[int], parts: torch.Tensor) -> None:
        strides = format.numel, *format.strides
        parts = parts.to(format.device)
        fits = layout.lies_as(parts, strides)
        self._buffers.put_all(places, parts if fits else layout.copy_as(parts, strides))

    def _keep_nothing(self, stack: Stack) -> None:
        """An empty parameter has nothing to call the function on, and its state stays as it is."""
        format = stack.format
        for ((_, dtype), _), places in zip(stack.first.tensors, stack.results, strict=True):
            shape, dtype = (stack.count, *format.placement.sizes), dtype or real_type(format.dtype)
            self._buffers.put_all(places, torch.empty(shape, dtype=dtype, device=format.device))

    def _run_jointly(self, members: Sequence[CallMember]) -> None:
        # The function keeps state of its own, so it must not run in a step that a device skips.
        members = [member for member in members if self._buffers.read(member.gate)]
        active = [m for m in self._members if self._buffers.may_hold(m.operands.active)]
        given = {}
        for member in members:
            (values,) = self._given(self._alone(member))
            given[member.operands.number] = stacked.filled(
                member.arguments, stacked.rows(values, 0)
            )
        numbers = dict.fromkeys(member.operands.number for member in self._members)
        tasks = [Task(self._params[number], given.get(number)) for number in numbers]
        results = self._call.function(tasks) if given else {}
        for member in active:
            param = self._params[member.operands.number]
            result = results.get(param, param.local.new_zeros(()))
            self._keep(self._alone(member), [[result[None]]])

    def _alone(self, member: CallMember) -> Stack:
        return self._planner.exactly([member], self._matrices)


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


def _shapes(stacks: Any) -> Any:
    return [*map(_shapes, stacks)] if isinstance(stacks, list) else tuple(stacks.shape[1:])
