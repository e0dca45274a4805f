"""Making executors for a table's parameters, and handing on what their programs export."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradweld.compiler.trace.frame import STEP, Variant
from gradweld.interop import collector
from gradweld.interop.tensors import dtensor, sharing
from gradweld.params.param import TrainedParam
from gradweld.params.state import StateStore
from gradweld.params.table import ParamTable
from gradweld.params.traces import Traced
from gradweld.runtime.execute.device import DeviceExecutor
from gradweld.runtime.execute.executor import Executor, SharedCounter, Sources
from gradweld.runtime.execute.ranks import RanksExecutor
from gradweld.runtime.program.build import build
from gradweld.runtime.program.commands import StepProgram
from gradweld.runtime.program.inputs import Environment

# By the parameter's place and the transform's position.
Exports = dict[tuple[int, int], dict[str, torch.Tensor]]


class Executors:
    def __init__(self, store: StateStore) -> None:
        self._table, self._store, self._team = store.table, store, store.team
        # One for each kind of call, by the arguments of `step`. They hold the state's tensors.
        self.kept: dict[tuple[Variant, int | None, int], Executor] = {}
        store.table.version.listen(self.drop)

    def drop(self) -> None:
        self.kept = {}

    def step(self, variant: Variant, first: int | None, count: int) -> Executor:
        """For `count` parameters from number `first` on, or for all. `kept` then has it."""
        params = self._table.params[first or 0 : (first or 0) + count]
        traced = self._store.traces.of(variant, guards_each=first is not None and count > 1)
        with collector.paused():
            made = self.executor(params, self.program(params, traced, self._table.settings.backend))
        self.kept[variant, first, count] = made
        return made

    def program(
        self, params: Sequence[TrainedParam], traced: Traced, backend: str, alone: bool = False
    ) -> StepProgram:
        """With `alone`, the program sends nothing to other ranks."""

        def places(values: Any) -> dict[tuple[Any, ...], int]:
            return {(values.position, *key): place for key, place in values.places.items()}

        shared = {
            key: n for other in self._table.others.values() for key, n in places(other).items()
        }
        groups, group = {param.group for param in params}, self._team.topology.group
        environment = Environment(
            self._store.tensors.starts,
            {number: shared | places(self._table.groups[number]) for number in groups},
            len(self._table.arguments),
            self._store.allocator.rows,
            1 if alone else group.size,
            1 if alone else self._team.topology.stages.size,
            # An exchange needs one process group.
            group.size if len(group.axes) == 1 and not alone else 1,
            self._store.run_cells,
        )
        return build(params, traced, backend, environment)

    def executor(self, params: Sequence[TrainedParam], program: StepProgram) -> Executor:
        on_device = RanksExecutor if program.inputs.status.size else DeviceExecutor
        kind = Executor if program.device is None else on_device
        return kind(program, params, self.sources(params), self._table.settings)

    def sources(self, params: Sequence[TrainedParam]) -> Sources:
        self._store.tensors.refuse_overlap()
        allocator, numbers = self._store.allocator, {param.number for param in params}
        shared = [
            SharedCounter(
                tensor, allocator.counters[allocator.rows[key], number, ...], key == STEP.key
            )
            for (key, number), tensor in allocator.shared.items()
            if number in numbers
        ]
        return Sources(
            self._store.tensors,
            self._table.arguments,
            allocator.counters,
            shared,
            self._team.blocks,
            self._table.seed or 0,
        )


def gather_exports(executor: Executor) -> Exports:
    """The whole tensors that transforms asked for. Shards take a collective each."""
    exports, executor.buffers.exports = executor.buffers.exports, []
    outputs: Exports = {}
    for number, (position, name), part in sorted(exports, key=lambda export: export[:2]):
        whole = dtensor.whole(dtensor.like(executor.params[number].distributed, part.contiguous()))
        outputs.setdefault((number, position), {})[name] = whole
    return outputs


def deliver(table: ParamTable, executor: Executor, outputs: Exports) -> None:
    for (number, position), tensors in outputs.items():
        transform = table.recipe.transforms[position]
        with sharing.released():
            transform.definition.deliver(transform.arguments, executor.params[number].name, tensors)
