"""Where among a program's values each `input` node of the IR is found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gradweld.compiler.ir import program as given
from gradweld.compiler.ir.node import SCALAR, Node
from gradweld.compiler.plan.passes import real_type
from gradweld.runtime.program.batches import Batch
from gradweld.runtime.program.commands import Copy, Inputs, Slot
from gradweld.runtime.program.sweeps import Places
from gradweld.runtime.program.values import Values

# The entries of `Inputs.step`. The third is the weight to report, which no program reads.
STEP = [given.SCALE, given.CALL_WEIGHT, None, given.HELD_WEIGHT, given.UPDATES]


class Environment(NamedTuple):
    """What a program's inputs are taken from, and how many ranks run it."""

    # Where each parameter's tensors start in the `TensorTable`.
    tensor_starts: Sequence[int]
    # For each group, the index of each transform's argument in the array of all arguments.
    argument_places: Mapping[int, Mapping[tuple[Any, ...], int]]
    arguments: int
    counter_rows: Mapping[str, int]
    group_size: int
    stages: int
    # How many ranks share the calls.
    owners: int
    # Where the state of each skip starts among the counters.
    run_cells: Mapping[Any, int]


class InputReader:
    def __init__(
        self, count: int, environment: Environment, values: Values, places: Places
    ) -> None:
        """For a program of `count` parameters."""
        self._count = count
        self._environment = environment
        self._values = values
        self._places = places
        sizes = len(STEP), environment.arguments, count, len(environment.counter_rows) * count
        step, arguments, has_gradient, counters = map(values.new, sizes)
        self.slots = Inputs(step, arguments, has_gradient, counters, Slot(0, 0), noise={})
        # `DIRECT`, `ACCUMULATING` and `SKIPPED`, once the builder has them.
        self.counts: dict[Node, Slot] = {}

    def of_step(self, node: Node | None) -> Slot:
        return Slot(self.slots.step.start + STEP.index(node), 1)

    def __call__(self, batch: Batch, node: Node) -> Slot:
        values, slots, (kind, *key) = self._values, self.slots, node.attr
        if node in STEP:
            return self.of_step(node)
        if node is given.HAS_GRADIENT:
            return values.take(slots.has_gradient.start + batch.numbers)
        if node is given.EPSILON:
            return values.constant(torch.finfo(real_type(batch.formats[0].dtype)).eps)
        if kind in ("count", "skipped"):
            return self.counts[node]
        if kind == "run":
            return Slot(slots.counters.start + self._environment.run_cells[key[0]] + key[1], 1)
        if kind == "argument":
            places, groups = self._environment.argument_places, [p.group for p in batch.params]
            known = {group: places[group][tuple(key)] for group in set(groups)}
            return values.take(slots.arguments.start + np.array([known[g] for g in groups]))
        if kind == "size":
            return values.constant(batch.sizes(key[0]))
        if kind == "noise":
            lane, half = key
            if lane not in slots.noise:
                slots.noise[lane] = values.new(2 * self._count)
            return values.take(slots.noise[lane].start + 2 * batch.numbers + half)
        if node.extent == SCALAR:
            row = self._environment.counter_rows[key[0]]
            return values.take(slots.counters.start + row * self._count + batch.numbers)
        slot = values.new(batch.size(node.extent or ()))
        # This copy needs none of the ops recorded so far, so it may go before them.
        values.commands.append(Copy(self._places.of(batch, key[0]).tolist(), slot, active=()))
        return slot
