"""A batch: tensors that share a plan, whose small values are computed together."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from gradweld.ir import node as ir
from gradweld.ir import noise
from gradweld.ir.node import REDUCTIONS, SCALAR, Node
from gradweld.ir.program import EPSILON, UPDATES
from gradweld.launch.item import Inputs, Item
from gradweld.launch.layout import Strides
from gradweld.launch.spaces import Array, Host
from gradweld.plan.passes import Plan, real_type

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
        self.device = items[0].local.device
        self.parts, self.counted = items[0].parts, items[0].counted
        # The shape of a value that is one number per tensor.
        self.column = (len(items), *[1] * len(strides or ()))
        self.numbers = np.array([item.number for item in items])
        self.values: dict[Node, Array] = {}
        groups, self._group_of = np.unique([item.group for item in items], return_inverse=True)
        self._groups: list[int] = groups.tolist()
        self._identities = np.array([item.identity for item in items], np.uint64)
        self._shapes = [item.tensor.shape for item in items]
        self._constants: dict[Node, Array] = {}
        self._scripts: dict[tuple[Node, ...], list[Any]] = {}
        self._needs: dict[Node, list[Node]] = {}
        states = {state.key: state for state in plan.program.states}
        stores = [(key, states[key].node, node) for key, node in plan.program.small_stores]
        self._unit_stores = [store for store in stores if store[1].extent != SCALAR]
        self._counter_keys = [key for key, old, _ in stores if old.extent == SCALAR]
        self._counter_nodes = tuple(node for _, old, node in stores if old.extent == SCALAR)

    def begin(self, inputs: Inputs, totals: dict[Hashable, Array]) -> None:
        self._inputs = inputs
        self._totals = totals
        self.values = self._constants.copy()

    def value(self, node: Node) -> Array:
        """Any value that is not one per element. A pass must have given the sweeps under it."""
        return self.values[node] if node in self.values else self.evaluate((node,))[0]

    def evaluate(self, nodes: tuple[Node, ...]) -> list[Array]:
        # A flat list of calls, since a step runs on caches that the backward pass has emptied.
        if nodes not in self._scripts:
            order = ir.walk(nodes, _computed)
            self._scripts[nodes] = [self._line(node) for node in order if not ir.sweeps(node)]
        values = self.values
        get = values.__getitem__
        for node, function, args in self._scripts[nodes]:
            if node not in values:
                values[node] = function(*map(get, args)) if args else function(self)
        return list(map(get, nodes))

    def each(self, node: Node) -> Array:
        """A value of scalar extent, as one number for each tensor."""
        return self.space.spread(self.value(node), len(self.items))

    def knows(self, node: Node) -> bool:
        """Whether the passes so far have given all that `node` needs."""
        if node not in self._needs:
            under = ir.walk([node], _computed)
            self._needs[node] = [n for n in under if not _computed(n)]
        return all(
            n.attr.key in self._totals if n.op == "total" else n in self.values
            for n in self._needs[node]
        )

    def counts(self) -> list[Array]:
        """The counters' next values, for `advance`. They depend on nothing that a device has."""
        return self.evaluate(self._counter_nodes)

    def advance(self, counts: list[Array]) -> None:
        for key, value in zip(self._counter_keys, counts, strict=True):
            self._inputs.counters[key][self.numbers] = value.reshape(-1) if value.ndim else value

    def commit(self) -> None:
        """Writes the state that has one value for each unit."""
        if not self._unit_stores:
            return
        where, gate = self.space.function("where"), self.value(self.plan.program.gate)
        new = [where(gate, self.value(node), self.value(old)) for _, old, node in self._unit_stores]
        for (key, _, _), value in zip(self._unit_stores, new, strict=True):
            targets = [item.state[key] for item in self.items]
            stacked = torch.as_tensor(value, dtype=targets[0].dtype, device=self.device)
            torch._foreach_copy_(targets, stacked.expand(len(targets), *targets[0].shape).unbind())

    def _line(self, node: Node) -> tuple[Node, Callable[..., Array], tuple[Node, ...]]:
        """How to compute a node: from its arguments' values or, if it lists none, the batch."""
        if node.op == "input":
            return node, partial(Batch._input, node=node), ()
        if node.op == "const":
            self._constants[node] = constant = _CONSTANTS[node.kind](node.attr)
            return node, lambda _: constant, ()
        if node.op == "total":
            return node, lambda batch: batch._totals[node.attr.key], ()
        if node.op not in REDUCTIONS:
            return node, self.space.function(node.op), node.args
        axes = tuple(1 + d for d in node.args[0].extent or () if d not in (node.extent or ()))
        reduce, square = self.space.reduce, node.op == "sumsq"
        return node, lambda x: reduce(node.op, x * x if square else x, axes), node.args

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
        if node is UPDATES:
            return np.float64(inputs.update)
        if node is EPSILON:
            return np.float64(torch.finfo(real_type(self.items[0].tensor.dtype)).eps)
        if key[0] == "noise":
            return noise.keys(self._identities, inputs.update, *key[1:]).reshape(self.column)
        if node.extent == SCALAR:
            counts = inputs.counters[key[1]][self.numbers]
            # Counters usually agree, and then all that follows from them is computed once.
            agree = counts.tobytes() == counts[:1].tobytes() * len(counts)
            return counts[0] if agree else counts.reshape(self.column)
        return self.space.adopt(torch.stack([item.state[key[1]] for item in self.items]))


def _computed(node: Node) -> bool:
    """Whether a batch computes a small value itself, and does not get it from a pass or a run."""
    return node.op != "total" and not ir.sweeps(node)


def _size(shape: Sequence[int], dims: tuple[int, ...]) -> int:
    return math.prod(shape[dim] for dim in dims)
