"""Running a call on tuples of parameters. Each rank has them whole, and does all the work."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

from gradweld.compiler import views
from gradweld.compiler.plan.passes import real_type
from gradweld.errors import RecipeError
from gradweld.interop.tensors import dtensor
from gradweld.recipe.parameters import Parameter
from gradweld.runtime.execute import stacked
from gradweld.runtime.execute.calls import Calls, Gathering
from gradweld.runtime.execute.stacks import Labelled, form, size_limit
from gradweld.runtime.program.commands import CallMember

Members = tuple[Parameter, ...]


class _Tuples(NamedTuple):
    """These have equal shapes and numbers, and the same members take part in each."""

    # For each place in a tuple, the parameters that have it, and their stack if they take part.
    roles: list[Members]
    stacks: dict[int, Gathering]
    dtype: torch.dtype
    device: torch.device


class CallsTogether(Calls):
    def __call__(self) -> None:
        for roles, stacks, dtype, device in self._planner.plan(self._plan) or ():
            with torch.autocast(device.type, enabled=False):
                self._run_tuples(roles, stacks, dtype)

    def _plan(self, labelled: Labelled) -> list[_Tuples]:
        active = {self._source(member): member for member, _ in labelled}
        tuples = {self._params[m.operands.number].members: (m, n) for m, n in labelled}
        alike: dict[tuple[Any, ...], list[Members]] = {}
        for members, (member, label) in tuples.items():
            format = member.operands.format
            forms = ((p.tensor.shape, p in active and form(active[p])) for p in members)
            key = real_type(format.dtype), format.device, label, *forms
            alike.setdefault(key, []).append(members)
        found = []
        for (dtype, device, *_), each in alike.items():
            size = max(size_limit(device) // max(1, *(m.tensor.numel() for m in each[0])), 1)
            for start in range(0, len(each), size):
                roles = list(zip(*each[start : start + size], strict=True))
                stacks = {
                    number: self._gathering([active[parameter] for parameter in role])
                    for number, role in enumerate(roles)
                    if role[0] in active
                }
                found.append(_Tuples(roles, stacks, dtype, device))
        return found

    def _source(self, member: CallMember) -> Parameter:
        return self._params[member.operands.number].source

    @cached_property
    def _any(self) -> dict[Parameter, CallMember]:
        return {self._source(member): member for member in self._members}

    def _run_tuples(
        self, roles: Sequence[Members], stacks: dict[int, Gathering], dtype: torch.dtype
    ) -> None:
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
            error.add_note(f"in the call of {self._call.name} on {roles[0][0].name}")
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
        for number, (stack, _) in stacks.items():
            self._put_wholes(stack, self._outputs(stack, [[each[number] for each in results]]))

    def _arguments_of(self, role: Gathering) -> list[Any]:
        if len((stack := role.stack).pieces) > 1:
            raise RecipeError(f"{stack.names[0]} is in a tuple, so a view cannot cut it unequally")
        return list(
            stacked.filled(stack.first.arguments, self._given(stack, self._wholes(role))[0])
        )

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
        state = member.sources[member.arguments[place].number].detail
        whole = dtensor.whole(self._params[member.operands.number].state[state.key])
        return views.unpack(state.shaped, member.operands.format.placement.shape, whole[None])[0]
