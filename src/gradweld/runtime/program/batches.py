"""Batches: parameters that share a plan, and whose small values are computed together.

A small value of a batch is one slot. If it is one number for each tensor, the slot has an entry for
each, or a single entry when all agree. If it is one number for each unit, the slot holds the
tensors' units one after another: all of them, even where this rank has only a shard.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import REDUCTIONS, SCALAR, Node
from gradweld.compiler.plan.passes import Plan
from gradweld.interop.tensors import layout
from gradweld.params.param import ParamFormat, TrainedParam
from gradweld.params.placement import Placement
from gradweld.runtime.program.commands import Index, Slot
from gradweld.runtime.program.routes import Route
from gradweld.runtime.program.values import Values, joined

Dims = tuple[int, ...]

# Conditions are 1 or 0 among the values, so these ops have arithmetic twins.
_ON_NUMBERS = {"and": "minimum", "or": "maximum", "xor": "ne"}


class Part(NamedTuple):
    """The parameters of a batch that one table of chunks serves."""

    route: Route
    # The parameters' rows in the batch.
    rows: Index
    formats: Sequence[ParamFormat]


class Batch:
    def __init__(
        self,
        members: Sequence[tuple[TrainedParam, Route]],
        first: int,
        values: Values,
        read_input: Callable[[Batch, Node], Slot],
        totals: Mapping[Hashable, Slot],
    ) -> None:
        """`first` is the number of the program's first parameter."""
        self.params = [param for param, _ in members]
        self.routes = [route for _, route in members]
        self.formats = [route.format for route in self.routes]
        self.numbers = np.array([param.number - first for param in self.params])
        self.plan: Plan = members[0][1].plan
        self.placement = self.formats[0].placement
        # The slot of each value so far. The builder adds the results of sweeps.
        self.slots: dict[Node, Slot] = {}
        # The places of each stream so far. See `sweeps.Places`.
        self.places: dict[str | Node, Index] = {}
        self._values = values
        self._read_input = read_input
        self._totals = totals
        self._sizes: dict[Dims, Index] = {SCALAR: np.ones(len(members), np.int64)}
        self._spreads: dict[tuple[Dims, Dims], Index] = {}
        rows: dict[Hashable, list[int]] = {}
        for row, (_, route) in enumerate(members):
            rows.setdefault(route.part, []).append(row)
        self.parts = [
            Part(members[each[0]][1], np.array(each), [self.formats[row] for row in each])
            for each in rows.values()
        ]

    def value(self, node: Node) -> Slot:
        """The slot of a value that is not elementwise. Its sweeps and totals must come first."""
        for each in ir.walk([node], lambda n: n not in self.slots and n.op != "total"):
            if each not in self.slots:
                self.slots[each] = self._computed(each)
        return self.slots[node]

    def each(self, node: Node) -> Index:
        """The position of a value of scalar extent, for each parameter."""
        return self.value(node).positions(len(self.params))

    @property
    def active(self) -> Slot:
        return self.value(self.plan.program.active)

    def sizes(self, dims: Dims) -> Index:
        """For each tensor, the product of its whole sizes along `dims`."""
        if dims not in self._sizes:
            known = {f: math.prod(f.placement.shape[d] for d in dims) for f in set(self.formats)}
            self._sizes[dims] = np.array([known[format] for format in self.formats], np.int64)
        return self._sizes[dims]

    def local_entries(self, part: Part, dims: Dims, in_memory_order: bool) -> Index:
        """The entries of a value along `dims` that this rank's tensors have, by tensor."""
        if not dims:
            return part.rows
        sizes, kept = self.sizes(dims), part.formats[0].placement.kept(dims)
        own = _numbered(kept)[kept.region]
        if in_memory_order:
            own = own.transpose(layout.memory_order(part.formats[0].strides))
        starts = np.cumsum(sizes) - sizes
        entries: Index = (starts[part.rows, None] + own.ravel()).ravel()
        return entries

    def _computed(self, node: Node) -> Slot:
        values, extent = self._values, node.extent or SCALAR
        if node.op == "const":
            return values.constant(node.attr)
        if node.op == "input":
            return self._read_input(self, node)
        if node.op == "total":
            return self._totals[node.attr.key]
        if node.op in REDUCTIONS:
            (arg,) = node.args
            assert arg.extent, "a sweep is needed before it has run"
            x, targets = self.slots[arg], self._spread(extent, arg.extent)
            x = values.apply("mul", x, x) if node.op == "sumsq" else x
            return values.reduce(node.op, x.positions(len(targets)), targets, self.size(extent))
        args = [self._broadcast(arg, extent) for arg in node.args]
        if node.op == "to_real":
            return args[0]
        if node.op == "not":
            return values.apply("eq", args[0], values.constant(0))
        return values.apply(_ON_NUMBERS.get(node.op, node.op), *args)

    def size(self, dims: Dims) -> int:
        """The entries of a value along `dims`, over all tensors."""
        return int(self.sizes(dims).sum())

    def _broadcast(self, node: Node, dims: Dims) -> Slot:
        slot = self.slots[node]
        if node.extent == dims or slot.size == 1:
            return slot
        return self._values.view(slot.start + self._spread(node.extent or SCALAR, dims))

    def stretched(self, node: Node, dims: Dims) -> Slot:
        """A value with a full entry for each of the units along `dims`."""
        self.value(node)
        return self._values.view(self._broadcast(node, dims).positions(self.size(dims)))

    def _spread(self, narrow: Dims, wide: Dims) -> Index:
        """The index that broadcasts a value along `narrow` to a value along `wide`."""
        if (narrow, wide) not in self._spreads:
            own = {
                f: np.broadcast_to(
                    _numbered(f.placement.kept(narrow)), f.placement.kept(wide).shape
                )
                for f in set(self.formats)
            }
            sizes = self.sizes(narrow)
            pairs = zip(self.formats, np.cumsum(sizes) - sizes, strict=True)
            self._spreads[narrow, wide] = joined([(own[f] + start).ravel() for f, start in pairs])
        return self._spreads[narrow, wide]


def _numbered(placement: Placement) -> Index:
    return np.arange(math.prod(placement.shape)).reshape(placement.shape)
