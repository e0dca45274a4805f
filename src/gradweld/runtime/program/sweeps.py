"""Turning one pass of a batch into commands: where its tensors and small operands are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradweld.compiler.ir.node import Node
from gradweld.compiler.ir.program import GRADIENT
from gradweld.compiler.lower import chunks
from gradweld.compiler.plan.kernel import Pass
from gradweld.params.param import TrainedParam
from gradweld.runtime.program import tiles
from gradweld.runtime.program.batches import Batch, Part
from gradweld.runtime.program.commands import Copy, Index, OperandPlaces, Rows, Slot, Sweep
from gradweld.runtime.program.values import Values, identity, joined


class Places:
    """Where in a program's list of tensors each stream of each batch is."""

    def __init__(self, params: Sequence[TrainedParam], starts: Sequence[int]) -> None:
        """`starts` has the place of each parameter's weight in the `TensorTable`."""
        first = params[0].number if params else 0
        self._starts = np.array(starts) + len(params) - starts[first]
        self._first_temporary = int(self._starts[first + len(params)])
        self.temporaries = 0

    def of(self, batch: Batch, stream: str | Node) -> Index:
        """For each parameter of the batch. The result of a call is a temporary."""
        if stream not in batch.places:
            batch.places[stream] = self._find(batch, stream)
        return batch.places[stream]

    def stage(self, batch: Batch) -> dict[str, Copy]:
        """Points the streams that must be copied to temporaries, and gives the copies by stream."""
        copies, routes = {}, batch.routes
        for stream in dict.fromkeys(s for route in dict.fromkeys(routes) for s in route.staged):
            rows = [row for row, route in enumerate(routes) if stream in route.staged]
            places, temporaries = self.of(batch, stream), self.new(len(rows))
            active = batch.each(batch.plan.program.active)[rows].tolist()
            strides = [batch.formats[row].strides for row in rows]
            copies[stream] = Copy(places[rows].tolist(), temporaries.tolist(), active, strides)
            places[rows] = temporaries
        return copies

    def gather(self, batch: Batch, row: int) -> tuple[Rows, list[tuple[int, int]]]:
        """Points one parameter's streams to copies of its listed rows.

        It gives the command that makes them, and the places of those that must be written back.
        """
        program, places = batch.plan.program, {}
        by_row = [state.key for state in program.states if state.extent and 0 in state.extent]
        for stream in (stream for stream in batch.plan.streams + by_row if stream != GRADIENT):
            own = self.of(batch, stream)
            places[stream] = int(own[row]), int(self.new(1)[0])
            own[row] = places[stream][1]
        active = int(batch.each(program.active)[row])
        written = [places[key] for key, _ in program.stores + program.small_stores if key in places]
        number, size = int(batch.numbers[row]), batch.formats[row].placement.shape[0]
        return Rows(number, size, list(places.values()), active, False), written

    def _find(self, batch: Batch, stream: str | Node) -> Index:
        if isinstance(stream, Node):
            return self.new(len(batch.params))
        if stream == GRADIENT:
            return batch.numbers.copy()
        formats = [param.format for param in batch.params if param.format]
        offsets = {format: list(format.streams).index(stream) for format in set(formats)}
        places: Index = self._starts[[param.number for param in batch.params]]
        return places + np.array([offsets[format] for format in formats], np.int64)

    def new(self, count: int) -> Index:
        """Places for temporaries."""
        self.temporaries += count
        return self._first_temporary + np.arange(self.temporaries - count, self.temporaries)


class BoundPass:
    """One pass of one batch. Making it records the ops that gather the kernel's operands."""

    def __init__(self, batch: Batch, sweep: Pass, values: Values, places: Places) -> None:
        self._batch = batch
        self._pass = sweep
        self._values = values
        count = len(batch.params)
        self._places = _columns([places.of(batch, stream) for stream in sweep.streams], count)
        # Kernels read a tensor's scalars from one row.
        self._scalars = values.view(_columns(list(map(batch.each, sweep.scalars)), count).ravel())
        # For each reduction: its cells, and the entry of the result that each is part of.
        self._cells: list[list[tuple[Slot, Index]]] = [[] for _ in sweep.reductions]

    def sweeps(self) -> list[Sweep]:
        return [
            self._in_torch(part) if part.route.backend == "torch" else self._compiled(part)
            for part in self._batch.parts
        ]

    def members(self) -> list[OperandPlaces]:
        """The operands of each parameter in turn, to run the pass in torch."""
        parts = self._batch.parts
        found = [member for part in parts for member in self._operands(part)]
        return [found[i] for i in np.argsort(joined([part.rows for part in parts]))]

    def fold(self) -> None:
        """Once the sweeps have run, gives the batch the reductions over this rank's tensors."""
        for node, cells in zip(self._pass.reductions, self._cells, strict=True):
            positions = joined([slot.positions() for slot, _ in cells])
            targets = joined([entries for _, entries in cells])
            size = self._batch.size(node.extent or ())
            self._batch.slots[node] = self._values.reduce(node.op, positions, targets, size)

    def _compiled(self, part: Part) -> Sweep:
        route, kernel = part.route, self._pass.kernel
        walk, cut = route.walk(kernel), tiles.CUTS[route.backend]
        table, owners, cells = (tiles.shaped if route.shaped else tiles.flat)(
            walk, cut, part.formats
        )
        rows = part.rows[owners]
        table[:, chunks.SCALARS] = self._scalars.start + rows * kernel.scalars
        table[:, walk.stream(0) : walk.small(0)] = self._places[rows]
        units, results = self._units(part, True), self._results(part, True, cells)
        for n, slot in enumerate(units + results):
            table[:, walk.small(n)] += slot.start
        reads = [self._scalars, *units, *results]
        return Sweep(kernel, route.backend, route.format.device, walk, table, reads, results)

    def _in_torch(self, part: Part) -> Sweep:
        kernel, device, members = self._pass.kernel, part.route.format.device, self._operands(part)
        writes = [cells[-1][0] for cells in self._cells]
        joins = not (part.route.shaped or kernel.blocked)
        return Sweep(kernel, "torch", device, writes=writes, members=members, joins=joins)

    def _operands(self, part: Part) -> list[OperandPlaces]:
        batch, count = self._batch, len(part.rows)

        def starts(slots: list[Slot]) -> list[list[int]]:
            each = [slot.start + np.arange(count) * (slot.size // count) for slot in slots]
            result: list[list[int]] = _columns(each, count).tolist()
            return result

        fields = (
            batch.numbers[part.rows].tolist(),
            part.formats,
            batch.each(batch.plan.program.active)[part.rows].tolist(),
            self._places[part.rows].tolist(),
            (self._scalars.start + part.rows * self._pass.kernel.scalars).tolist(),
            starts(self._units(part, False)),
            starts(self._results(part, False)),
        )
        return list(map(OperandPlaces, *fields))

    def _units(self, part: Part, compiled: bool) -> list[Slot]:
        batch, slots = self._batch, []
        for node in self._pass.units:
            dims = node.extent or ()
            positions = batch.value(node).positions(batch.size(dims))
            slots.append(self._values.view(positions[batch.local_entries(part, dims, compiled)]))
        return slots

    def _results(self, part: Part, compiled: bool, cells: Sequence[Index] = ()) -> list[Slot]:
        """Cells for each reduction's partial results. In torch, there is one for each entry."""
        for n, node in enumerate(self._pass.reductions):
            entries = self._batch.local_entries(part, node.extent or (), compiled)
            entries = entries[cells[n]] if compiled else entries
            self._cells[n].append((self._values.filled(len(entries), identity(node.op)), entries))
        return [each[-1][0] for each in self._cells]


def merged(sweeps: Sequence[Sweep]) -> list[Sweep]:
    """One launch for each compiled kernel and device, whatever batches share it."""
    alike: dict[Any, list[Sweep]] = {}
    for sweep in (sweep for sweep in sweeps if sweep.table is not None and len(sweep.table)):
        alike.setdefault((sweep.walk, sweep.backend, sweep.device), []).append(sweep)
    compiled = [
        each[0]._replace(
            table=np.concatenate([sweep.table for sweep in each if sweep.table is not None]),
            reads=[slot for sweep in each for slot in sweep.reads],
            writes=[slot for sweep in each for slot in sweep.writes],
        )
        for each in alike.values()
    ]
    return compiled + [sweep for sweep in sweeps if sweep.table is None]


def _columns(columns: Sequence[Index], rows: int) -> Index:
    return np.array(columns, np.int64).reshape(len(columns), rows).T
