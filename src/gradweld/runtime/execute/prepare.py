"""Making the executor for a table's parameters, and handing on what its program exports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gradweld.compiler.trace.frame import STEP, Variant
from gradweld.interop import collector
from gradweld.interop.tensors import dtensor, sharing
from gradweld.params.param import TrainedParam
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


def step(table: ParamTable, variant: Variant, first: int | None, count: int) -> Executor:
    """For `count` parameters from number `first` on, or for all. The table's cache keeps it."""
    params = table.params[first or 0 : (first or 0) + count]
    traced = table.traces.of(variant, guards_each=first is not None and count > 1)
    with collector.paused():
        made = executor(table, params, program(table, params, traced, table.settings.backend))
    table.cache.executors[variant, first, count] = made
    return made


def program(
    table: ParamTable,
    params: Sequence[TrainedParam],
    traced: Traced,
    backend: str,
    alone: bool = False,
) -> StepProgram:
    """With `alone`, the program sends nothing to other ranks."""

    def places(values: Any) -> dict[tuple[Any, ...], int]:
        return {(values.position, *key): place for key, place in values.places.items()}

    shared = {key: n for other in table.others.values() for key, n in places(other).items()}
    groups, group = {param.group for param in params}, table.topology.group
    environment = Environment(
        table.cache.tensors.starts,
        {number: shared | places(table.groups[number]) for number in groups},
        len(table.arguments),
        table.store.rows,
        1 if alone else group.size,
        1 if alone else table.topology.stages.size,
        # An exchange needs one process group.
        group.size if len(group.axes) == 1 and not alone else 1,
    )
    return build(params, traced, backend, environment)


def executor(table: ParamTable, params: Sequence[TrainedParam], program: StepProgram) -> Executor:
    on_device = RanksExecutor if program.inputs.status.size else DeviceExecutor
    kind = Executor if program.device is None else on_device
    return kind(program, params, sources(table, params), table.settings)


def sources(table: ParamTable, params: Sequence[TrainedParam]) -> Sources:
    table.cache.tensors.refuse_overlap()
    store, numbers = table.store, {param.number for param in params}
    shared = [
        SharedCounter(tensor, store.counters[store.rows[key], number, ...], key == STEP.key)
        for (key, number), tensor in store.shared.items()
        if number in numbers
    ]
    return Sources(table.cache.tensors, table.arguments, table.store.counters, shared, table.blocks)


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
