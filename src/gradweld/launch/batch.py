"""A batch: tensors that share a plan, whose small values are computed together."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from gradweld.ir import noise
from gradweld.ir.node import REDUCTIONS, SCALAR, Node
from gradweld.launch.item import Inputs, Item
from gradweld.launch.layout import Strides
from gradweld.launch.spaces import Array, Host
from gradweld.plan.passes import Plan

_CONSTANTS: dict[str, Any] = {"real": np.float64, "bool": np.bool_, "bits": np.int32}


class Batch:
    """A flat batch holds tensors of any shapes, and each small value is one number per tensor.

    A shaped batch holds tensors of one shape and one layout, `strides`. Its small values have
    the tensors' dimensions after the first axis, so that values per unit broadcast.
    """

    def __init__(
        self, plan: Plan, items: Sequence[Item], backend: str, strides: Strides | None, space: Host
    ) -> None:
        self.plan = plan
        self.items = items
        self.backend = backend
        self.strides = strides
        self.space = space
        self.device = items[0].tensor.device
        # The shape of a value that is one number per tensor.
        self.column = (len(items), *[1] * len(strides or ()))
        self.numbers = np.array([item.number for item in items])
        self.values: dict[Node, Array] = {}
        groups, self._group_of = np.unique([item.group for item in items], return_inverse=True)
        self._groups: list[int] = groups.tolist()
        self._identities = np.array([item.identity for item in items], np.uint64)
        self._shapes = [item.tensor.shape for item in items]
        self._constants: dict[Node, Array] = {}

    def begin(self, inputs: Inputs, totals: dict[Hashable, Array]) -> None:
        self._inputs = inputs
        self._totals = totals
        self.values = self._constants.copy()

    def value(self, node: Node) -> Array:
        """Any value that is not one per element. A pass must have given the sweeps under it."""
        value = self.values.get(node)
        if value is None:
            value = self.values[node] = self._compute(node)
        return value

    def each(self, node: Node) -> Array:
        """A value of scalar extent, as one number for each tensor."""
        value = self.value(node)
        return value.reshape(-1) if value.ndim else np.full(len(self.items), value)

    def commit(self) -> None:
        """Writes the state that is not one per element."""
        program = self.plan.program
        if not self.value(program.gate):
            return
        extents = {state.key: state.extent for state in program.states}
        for key, node in program.small_stores:
            if extents[key] == SCALAR:
                self._inputs.counters[key][self.numbers] = self.value(node).reshape(-1)
            else:
                targets = [item.state[key] for item in self.items]
                value = torch.as_tensor(self.value(node), device=self.device)
                torch._foreach_copy_(
                    targets, value.expand(len(targets), *targets[0].shape).unbind()
                )

    def _compute(self, node: Node) -> Array:
        op = node.op
        if op == "input":
            return self._input(node)
        if op == "const":
            self._constants[node] = _CONSTANTS[node.kind](node.attr)
            return self._constants[node]
        if op == "total":
            return self._totals[node.attr.key]
        args = [self.value(arg) for arg in node.args]
        if op not in REDUCTIONS:
            return self.space.apply(op, args)
        axes = tuple(1 + dim for dim in node.args[0].extent or () if dim not in (node.extent or ()))
        return self.space.reduce(op, args[0] * args[0] if op == "sumsq" else args[0], axes)

    def _input(self, node: Node) -> Array:
        key, inputs = node.attr, self._inputs
        if key in inputs.shared:
            return inputs.shared[key]
        if key[0] == "argument":
            values = [inputs.by_group[group][key] for group in self._groups]
            if values.count(values[0]) == len(values):
                return np.float64(values[0])
            return np.array(values)[self._group_of].reshape(self.column)
        if key[0] == "size":
            sizes = [_size(shape, key[1]) for shape in self._shapes]
            self._constants[node] = np.array(sizes, np.float64).reshape(self.column)
            return self._constants[node]
        if key[0] == "noise":
            return noise.keys(self._identities, inputs.update, *key[1:]).reshape(self.column)
        if node.extent == SCALAR:
            counts = inputs.counters[key[1]][self.numbers]
            # Counters usually agree, and then all that follows from them is computed once.
            return counts[0] if (counts == counts[0]).all() else counts.reshape(self.column)
        return self.space.adopt(torch.stack([item.state[key[1]] for item in self.items]))


def _size(shape: Sequence[int], dims: tuple[int, ...]) -> int:
    return math.prod(shape[dim] for dim in dims)
