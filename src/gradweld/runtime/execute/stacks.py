"""Dividing a call's parameters into stacks, so that its cost in Python does not grow with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch

from gradweld.compiler import views
from gradweld.compiler.ir.call import View
from gradweld.params.param import TrainedParam
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.program.commands import CallMember

# The most elements in one argument of a stack, unless a single matrix has more. This bounds a
# call's scratch memory. A CPU is faster with a stack that stays in its cache.
_ON_CPU, _ON_DEVICE = 2**18, 2**26
# Plans change with the set of parameters that have a gradient, so not all are kept.
_KEPT_PLANS = 8

# The view and the shape of the tensor that the function works on.
Matrices = tuple[View, tuple[int, ...]]
MatricesOf = Callable[[CallMember], Matrices]


class Stack:
    """Parameters of one shape and layout, which have the same numbers among their arguments.

    A tensor "of the stack" has a leading dimension with an entry for each of them.
    """

    def __init__(
        self, members: Sequence[CallMember], matrices: Matrices, params: Sequence[TrainedParam]
    ) -> None:
        self.members, self.first, self.count = members, members[0], len(members)
        self.view, self.shape = matrices
        self.pieces = views.pieces(*matrices)
        self.format = self.first.operands.format
        self.names = [params[member.operands.number].name for member in members]
        self.places = [member.place for member in members]
        # For each source, result that kernels read, and store: its place for each member.
        self.sources = _columns([[source.at for source in m.sources] for m in members])
        self.results = _columns([[place for _, place in m.tensors] for m in members])
        self.targets = _columns([[store.target for store in m.stores] for m in members])
        # Computes the arguments, once it has been compiled.
        self.launch: Callable[[], object] | None = None


class Planner:
    def __init__(
        self, members: Sequence[CallMember], buffers: Buffers, params: Sequence[TrainedParam]
    ) -> None:
        self._members, self._buffers, self._params = members, buffers, params
        self._conditions = np.array([(m.operands.active, m.gate) for m in members], np.int64)
        self._numbers = {m.place: [s.at for s in m.sources if s.kind == "number"] for m in members}
        self._plans: dict[Hashable, list[Stack]] = {}
        self._given: dict[Hashable, Stack] = {}

    def taking_part(self) -> list[CallMember]:
        holds = np.flatnonzero(self._buffers.may_all_hold(self._conditions).all(1))
        return [self._members[number] for number in holds.tolist()]

    def stacks(self, members: Sequence[CallMember], matrices: MatricesOf) -> list[Stack]:
        """They follow from this step's numbers alone, since stacking may change the rounding."""
        places = tuple([member.place for member in members])
        numbers = self._buffers.read_all(np.array([self._numbers[p] for p in places], np.int64))
        kinds, seen = None, dict[Hashable, int]()
        if not (numbers == numbers[:1]).all():
            kinds = tuple([seen.setdefault(tuple(row), len(seen)) for row in numbers.tolist()])
        if (key := (places, kinds)) not in self._plans:
            if len(self._plans) >= _KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = self._plan(members, kinds or [0] * len(members), matrices)
        return self._plans[key]

    def exactly(self, members: Sequence[CallMember], matrices: MatricesOf) -> Stack:
        """The stack of these members, which must have one `form`."""
        if (key := tuple([member.place for member in members])) not in self._given:
            if len(self._given) >= 2 * len(self._members):
                del self._given[next(iter(self._given))]
            self._given[key] = Stack(members, matrices(members[0]), self._params)
        return self._given[key]

    def _plan(
        self, members: Sequence[CallMember], kinds: Sequence[int], matrices: MatricesOf
    ) -> list[Stack]:
        alike: dict[Hashable, list[CallMember]] = {}
        for member, kind in zip(members, kinds, strict=True):
            alike.setdefault((kind, matrices(member), form(member)), []).append(member)
        stacks = []
        for each in alike.values():
            limit = size_limit(each[0].operands.format.device)
            count = max(1, limit // max(_largest(each[0]), 1))
            parts = (each[start : start + count] for start in range(0, len(each), count))
            stacks += [Stack(part, matrices(part[0]), self._params) for part in parts]
        return stacks


def form(member: CallMember) -> Hashable:
    """Equal for members whose tensors may lie one after another in one stack."""
    format = member.operands.format
    layout = format.placement, format.strides, format.is_distributed
    return member.backend, id(member.kernel), format.dtype, format.device, layout


def size_limit(device: torch.device) -> int:
    return _ON_CPU if device.type == "cpu" else _ON_DEVICE


def _largest(member: CallMember) -> int:
    format = member.operands.format
    states = (format.specs[s.detail.key].placement for s in member.sources if s.kind == "state")
    return max(math.prod(each.shape) for each in (format.placement, *states))


def _columns(rows: list[list[int]]) -> list[list[int]]:
    return list(map(list, zip(*rows, strict=True)))
