"""Running a `Call`, a stack at a time: gathering its arguments, and keeping its results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from gradweld.compiler import views
from gradweld.errors import RecipeError
from gradweld.interop.tensors import layout
from gradweld.params.blocks import Blocks
from gradweld.params.param import ParamFormat, TrainedParam
from gradweld.params.placement import Placement
from gradweld.runtime.execute import arguments, messages, stacked, stacks
from gradweld.runtime.execute.buffers import Buffers, NewState
from gradweld.runtime.execute.stacks import Labelled, Operand, Planner, Stack
from gradweld.runtime.program.commands import Call, CallMember, is_sharded

# For each piece of the view, the function's arguments or results for all of a stack's matrices.
ByPiece = list[list[Any]]
# A tensor of the stack for each of `Stack.inputs`, or for each of `Stack.outputs`.
Tensors = list[torch.Tensor]


class _Kept(NamedTuple):
    """The results that later calls take. It stands at the place of each member."""

    places: list[int]
    by_piece: list[dict[int, Any]]


class Gathering(NamedTuple):
    """A stack, with the messages that give every rank its whole inputs if it is sharded."""

    stack: Stack
    messages: messages.Messages | None


class Calls:
    """Every rank runs the function on all the whole tensors."""

    def __init__(
        self, command: Call, buffers: Buffers, params: Sequence[TrainedParam], blocks: Blocks
    ) -> None:
        self._call, self._members, self._failure = command.call, command.members, command.failure
        self._buffers, self._params = buffers, params
        self._group, self._ask = blocks.group, blocks.of
        self._function = stacked.StackedFunction(self._call)
        # Ranks must send the same messages, whether or not their host knows of a skip.
        self._planner = Planner[Any](self._members, buffers, is_gated=not command.has_owners)

    def __call__(self) -> None:
        for each in self._planner.plan(self._plan) or ():
            self._put_wholes(each.stack, self._run(each.stack, self._wholes(each)))

    def _plan(self, members: Labelled) -> Any:
        return list(map(self._gathering, stacks.alike(members)))

    @cached_property
    def _blocks(self) -> dict[int, Sequence[Placement]]:
        """By a member's place, its block on each rank. The first use may take a collective."""
        found = self._ask([self._params[member.operands.number] for member in self._members])
        return {member.place: each for member, each in zip(self._members, found, strict=True)}

    def _blocks_of(self, stack: Stack, operand: Operand) -> Sequence[Placement]:
        own, ranks = operand.placement, self._group.size
        if own.parts == 1:
            return [own] * ranks
        if operand.state is None:
            return self._blocks[stack.first.place]
        return [Placement.rows(own.shape, rank, own.parts, own.counted) for rank in range(ranks)]

    def _gathering(self, members: Sequence[CallMember]) -> Gathering:
        stack = Stack(members, self._params, self._call.view)
        if not is_sharded(stack.first):
            return Gathering(stack, None)
        transfers = [
            messages.Transfer(
                each.dtype,
                messages.by_count([stack.count], each.placement.sizes),
                messages.by_block(stack.count, self._blocks_of(stack, each)),
            )
            for each in stack.inputs
            if each.placement.parts > 1
        ]
        return Gathering(stack, messages.Messages(self._group, transfers, stack.format.device))

    def _wholes(self, gathering: Gathering) -> Tensors:
        stack, plan = gathering
        parts = self._parts(stack)
        if plan is None:
            return parts
        sharded = [number for number, each in enumerate(stack.inputs) if each.placement.parts > 1]
        for number, whole in zip(sharded, plan.start([parts[n] for n in sharded])(), strict=True):
            parts[number] = whole
        return parts

    def _parts(self, stack: Stack) -> Tensors:
        """This rank's part of the inputs, as new tensors."""
        found, tensors = arguments.compute(stack, self._buffers), self._buffers.tensors
        for source, places in zip(stack.first.sources, stack.sources, strict=True):
            if source.kind == "state":
                found.append(torch.stack([tensors[place] for place in places]))
        return found

    def _run(self, stack: Stack, inputs: Tensors) -> Tensors:
        """From whole inputs to whole outputs. An empty parameter's state stays as it is."""
        if 0 in stack.shape:
            shape, device = (stack.count, *stack.shape), stack.format.device
            kept = (each for each in stack.outputs if each.state is None)
            return [torch.empty(shape, dtype=each.dtype, device=device) for each in kept]
        with torch.autocast(stack.format.device.type, enabled=False):
            given = zip(stack.pieces, self._given(stack, inputs), strict=True)
            return self._outputs(stack, [self._apply(stack, piece, each) for piece, each in given])

    def _given(self, stack: Stack, inputs: Tensors) -> ByPiece:
        """Contiguous tensors that nothing else holds, so that the function may change them."""
        columns: list[Sequence[Any]] = []
        states = (x for x, each in zip(inputs, stack.inputs, strict=True) if each.state)
        for (kind, at, detail), places in zip(stack.first.sources, stack.sources, strict=True):
            if kind == "number":
                columns.append([self._buffers.read(at)] * len(stack.pieces))
            elif kind == "tensor":
                columns.append(views.split(stack.view, inputs[at]))
            elif kind == "state":
                columns.append(views.unpack(detail.shaped, stack.shape, next(states)))
            else:
                columns.append(self._earlier(stack, places, detail))
        by_piece = zip(*columns, strict=True) if columns else [()] * len(stack.pieces)
        return [stacked.contiguous(list(each)) for each in by_piece]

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
        size = max(1, stacks.size_limit(stack.format.device) // math.prod(piece.shape))
        names = [name for name in stack.names for _ in range(piece.matrices)]
        parts = []
        # Only a single parameter of many matrices is ever larger than the limit.
        for start in range(0, len(names), size):
            own = slice(start, start + size)
            part = given if len(names) <= size else stacked.rows(given, own)
            again = part.copy if self._function.runs_once else partial(stacked.joined, [part])
            parts.append(self._function(again, names[own]))
        return parts[0] if len(parts) == 1 else stacked.joined(parts)

    def _outputs(self, stack: Stack, by_piece: ByPiece) -> Tensors:
        """Checks the results' shapes now, since the write must not fail."""
        first = stack.first
        kept = _Kept(stack.places, [{n: each[n] for n in first.kept} for each in by_piece])
        for place in stack.places if first.kept else ():
            self._buffers.tensors[place] = kept
        states = [
            self._state_from(stack, store.state, [each[store.result] for each in by_piece])
            for store in first.stores
        ]
        tensors = [
            self._tensor_from(stack, output.dtype, [each[result.number] for each in by_piece])
            for (result, _), output in zip(first.tensors, stack.outputs, strict=False)
        ]
        return tensors + states

    def _state_from(self, stack: Stack, state: Any, found: list[Any]) -> torch.Tensor:
        for result, piece in zip(found, stack.pieces, strict=True):
            if _shapes(result) != (wanted := views.state_shapes(state.shaped, piece.shape)):
                raise RecipeError(
                    f"{state.key} of {stack.names[0]} is {wanted}, but {self._call.name} gives "
                    f"{_shapes(result)} for it. Compute it inside a call"
                )
        spec, device = stack.format.specs[state.key], stack.format.device
        parts = list(stacked.tensors_in(found))
        if len(parts) != 1:
            parts = [part.reshape(stack.count, part.numel() // stack.count) for part in parts]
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

    def _put_wholes(self, stack: Stack, wholes: Tensors) -> None:
        # A view would keep all of it alive.
        parts = [
            whole if each.placement.parts == 1 else whole[:, *each.placement.region].clone()
            for whole, each in zip(wholes, stack.outputs, strict=False)
        ]
        self._put(stack, parts)

    def _put(self, stack: Stack, parts: Tensors) -> None:
        """Leaves this rank's part of the outputs where kernels and the `Store` find them."""
        format, buffers = stack.format, self._buffers
        strides = format.numel, *format.strides
        for places, part in zip(stack.results, parts, strict=False):
            fits = layout.lies_as(part, strides)
            buffers.put_all(places, part if fits else layout.copy_as(part, strides))
        for targets, part in zip(stack.targets, parts[len(stack.results) :], strict=False):
            buffers.new_states.append(NewState(targets, stack.places, part))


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


def _shapes(found: Any) -> Any:
    return [*map(_shapes, found)] if isinstance(found, list) else tuple(found.shape[1:])
