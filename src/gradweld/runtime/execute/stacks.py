"""Dividing a call's parameters into stacks, so that its cost in Python does not grow with them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from gradweld.compiler import views
from gradweld.compiler.ir.call import View
from gradweld.compiler.plan.passes import real_type
from gradweld.params.param import TrainedParam
from gradweld.params.placement import Placement
from gradweld.runtime.execute.buffers import Buffers
from gradweld.runtime.program.commands import CallMember

# The most elements in one argument of a stack, unless a single matrix has more. This bounds a
# call's scratch memory. A CPU is faster with a stack that stays in its cache.
_ON_CPU, _ON_DEVICE = 2**18, 2**26
# Plans change with the set of parameters that have a gradient, so not all are kept.
_KEPT_PLANS = 8

Plan = TypeVar("Plan")
# The members that take part in a step, each with a label that is equal where their numbers are.
Labelled = Sequence[tuple[CallMember, int]]


class Operand(NamedTuple):
    """A tensor that a call takes or gives for each parameter."""

    dtype: torch.dtype
    placement: Placement
    # The key of the state that it is. Without one, it has its parameter's shape.
    state: str | None = None


class Stack:
    """Parameters of one shape and layout.

    A tensor "of the stack" has a leading dimension with an entry for each of them.
    """

    def __init__(
        self,
        members: Sequence[CallMember],
        params: Sequence[TrainedParam],
        view: View,
        is_local: bool = False,
    ) -> None:
        """With `is_local`, the function works on this rank's blocks, and not on whole tensors."""
        self.members, self.first, self.count = members, members[0], len(members)
        self.format = format = self.first.operands.format
        self.view, self.shape = view, format.placement.sizes if is_local else format.placement.shape
        self.pieces = views.pieces(view, self.shape)
        self.names = [params[member.operands.number].name for member in members]
        self.places = [member.place for member in members]
        # For each source, result that kernels read, and store: its place for each member.
        self.sources = _columns([[source.at for source in m.sources] for m in members])
        self.results = _columns([[place for _, place in m.tensors] for m in members])
        self.targets = _columns([[store.target for store in m.stores] for m in members])
        # Computes the arguments, once it has been compiled.
        self.launch: Callable[[], object] | None = None

        def state(key: str) -> Operand:
            return Operand(format.specs[key].dtype, format.specs[key].placement, key)

        first, real = self.first, real_type(format.dtype)
        # What the kernel computes and then the state; what kernels read and then the new state.
        self.inputs = [Operand(dtype, format.placement) for dtype in first.argument_types]
        self.inputs += [state(s.detail.key) for s in first.sources if s.kind == "state"]
        self.outputs = [Operand(r.dtype or real, format.placement) for r, _ in first.tensors]
        self.outputs += [state(store.state.key) for store in first.stores]


class Planner(Generic[Plan]):
    """Keeps a plan for each set of members. It follows from a step's own numbers alone, since
    stacking may change the rounding."""

    def __init__(self, members: Sequence[CallMember], buffers: Buffers, is_gated: bool) -> None:
        """Unless `is_gated`, a member takes part even in a step that is known to be skipped."""
        self._members, self._buffers = members, buffers
        conditions = [(m.operands.active, m.gate)[: 1 + is_gated] for m in members]
        self._conditions = np.array(conditions, np.int64)
        numbers = [[s.at for s in member.sources if s.kind == "number"] for member in members]
        self._numbers = np.array(list(itertools.zip_longest(*numbers, fillvalue=0)), np.int64).T
        self._plans: dict[Hashable, Plan] = {}
        self._last = b"", np.zeros(0, np.int64)

    def plan(self, make: Callable[[Labelled], Plan]) -> Plan | None:
        """None if no member takes part."""
        # Usually the conditions are those of the last step, which is quick to tell.
        if (conditions := self._buffers.host.take(self._conditions).tobytes()) != self._last[0]:
            holds = self._buffers.may_all_hold(self._conditions).all(1)
            self._last = conditions, np.flatnonzero(holds)
        if not len(rows := self._last[1]):
            return None
        labels = np.zeros_like(rows)
        if self._numbers.size:
            numbers = self._buffers.read_all(self._numbers[rows])
            if numbers.tobytes() != numbers[0].tobytes() * len(rows):
                _, firsts, found = np.unique(numbers, True, True, axis=0)
                labels = firsts[found.ravel()]
        if (key := (rows.tobytes(), labels.tobytes())) not in self._plans:
            if len(self._plans) >= _KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
            members = map(self._members.__getitem__, rows.tolist())
            self._plans[key] = make(list(zip(members, labels.tolist(), strict=True)))
        return self._plans[key]


def alike(members: Labelled) -> Iterable[list[CallMember]]:
    """Lists of members that may be one stack each."""
    found: dict[Hashable, list[CallMember]] = {}
    for member, label in members:
        found.setdefault((label, form(member)), []).append(member)
    return (part for each in found.values() for part in within_limit(each))


def within_limit(members: list[CallMember]) -> list[list[CallMember]]:
    """Divides members of one form into as few lists as a call's scratch memory allows."""
    limit = size_limit(members[0].operands.format.device)
    count = max(1, limit // max(largest(members[0]), 1))
    return [members[start : start + count] for start in range(0, len(members), count)]


def form(member: CallMember) -> Hashable:
    """Equal for members whose tensors may lie one after another in one stack."""
    format = member.operands.format
    layout = format.placement, format.strides, format.is_distributed
    return member.backend, id(member.kernel), format.dtype, format.device, layout


def size_limit(device: torch.device) -> int:
    return _ON_CPU if device.type == "cpu" else _ON_DEVICE


def largest(member: CallMember) -> int:
    """The elements of its largest whole argument."""
    format = member.operands.format
    states = (format.specs[s.detail.key].placement for s in member.sources if s.kind == "state")
    return max(math.prod(each.shape) for each in (format.placement, *states))


def _columns(rows: list[list[int]]) -> list[list[int]]:
    return list(map(list, zip(*rows, strict=True)))
