"""Running a call on tuples of parameters. Each rank has them whole, and does all the work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradweld.compiler import views
from gradweld.compiler.plan.passes import real_type
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor
from gradweld.recipe.parameters import Parameter
from gradweld.runtime.execute import stacked
from gradweld.runtime.execute.calls import Calls
from gradweld.runtime.execute.stacks import Stack, form, size_limit
from gradweld.runtime.program.commands import CallMember

Members = tuple[Parameter, ...]


class CallsTogether(Calls):
    def __call__(self) -> None:
        active = {self._source(member): member for member in self._planner.taking_part()}
        self._any = {self._source(member): member for member in self._members}
        alike: dict[tuple[Any, ...], list[Members]] = {}
        for members in dict.fromkeys(
            self._params[m.operands.number].members for m in active.values()
        ):
            first = next(active[each] for each in members if each in active)
            numbers = [self._buffers.read(s.at) for s in first.sources if s.kind == "number"]
            format = first.operands.format
            shapes = (
                (each.tensor.shape, each in active and form(active[each])) for each in members
            )
            key = real_type(format.dtype), format.device, *numbers, *shapes
            alike.setdefault(key, []).append(members)
        for (dtype, device, *_), tuples in alike.items():
            size = max(size_limit(device) // max(1, *(m.tensor.numel() for m in tuples[0])), 1)
            with torch.autocast(device.type, enabled=False):
                for start in range(0, len(tuples), size):
                    self._run_tuples(tuples[start : start + size], active, dtype)

    def _source(self, member: CallMember) -> Parameter:
        return self._params[member.operands.number].source

    def _run_tuples(
        self, tuples: Sequence[Members], active: dict[Parameter, CallMember], dtype: torch.dtype
    ) -> None:
        """These have equal shapes and numbers, and the same members take part in each."""
        roles = list(zip(*tuples, strict=True))
        stacks = {
            number: self._planner.exactly([active[each] for each in role], self._matrices)
            for number, role in enumerate(roles)
            if role[0] in active
        }
        given = [self._arguments_of(stacks[n]) if n in stacks else None for n in range(len(roles))]
        first = next(each for each in given if each is not None)
        own = [
            each or self._of_absent(role, first, dtype)
            for each, role in zip(given, roles, strict=True)
        ]
        arguments = [
            column if any(map(torch.is_tensor, column)) else constant
            for constant, column in zip(first, zip(*own, strict=True), strict=True)
        ]
        try:
            found = self._call.function(*arguments)
        except Exception as error:
            error.add_note(f"in the call of {self._call.name} on {tuples[0][0].name}")
            raise
        results = [found] if self._call.results == 1 else found
        is_whole = isinstance(results, tuple | list) and len(results) == self._call.results
        if not is_whole or not all(
            isinstance(r, tuple | list) and len(r) == len(roles) for r in results
        ):
            raise RecipeError(
                f"{self._call.name} must return {self._call.results} results, each a tuple with a "
                f"tensor for each of the {len(roles)} members"
            )
        for number, stack in stacks.items():
            self._keep(stack, [[result[number] for result in results]])

    def _arguments_of(self, stack: Stack) -> list[Any]:
        """Those of one role."""
        if len(stack.pieces) > 1:
            raise RecipeError(f"{stack.names[0]} is in a tuple, so a view cannot cut it unequally")
        return list(stacked.filled(stack.first.arguments, self._given(stack)[0]))

    def _of_absent(self, role: Members, first: list[Any], dtype: torch.dtype) -> list[Any]:
        """For members that sit the update out: their weights, their state, and else zeros."""
        call, found = self._call, list[Any]()
        like = next((x for x in first if torch.is_tensor(x)), role[0].tensor)
        weights = torch.cat([self._stack(dtensor.whole(each.tensor)) for each in role])
        weights = weights.to(like.device, dtype)
        members = [self._any.get(each) for each in role]
        for place, example in enumerate(first):
            if place in call.weights:
                found.append(weights.clone())
            elif not torch.is_tensor(example):
                found.append(None)
            elif place in call.states:
                if None in members:
                    raise RecipeError(f"{role[0].name} is frozen, but {call.name} needs its state")
                found.append(torch.cat([self._state_at(member, place) for member in members]))
            else:
                found.append(torch.zeros_like(weights))
        return found

    def _stack(self, tensor: torch.Tensor) -> torch.Tensor:
        return views.split(self._call.view, tensor[None])[0]

    def _state_at(self, member: Any, place: int) -> Any:
        _, at, state = member.sources[member.arguments[place].number]
        (whole,) = self._states(stack := self._alone(member), state.key, [at])
        return views.unpack(state.shaped, stack.shape, whole[None])[0]
