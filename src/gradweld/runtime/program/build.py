"""Building a step program from the traced programs and the parameters as they lie in memory.

The program follows the rounds of the planner's timeline. Each round is: calls into torch, one
sweep for each kernel, folding the sweeps' partial results, and the totals over all tensors and
ranks. Small values are computed as late as possible, just before the command that needs them.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir import program as given
from gradweld.compiler.ir.node import ELEMENT, SCALAR
from gradweld.compiler.plan import guard
from gradweld.compiler.plan.kernel import Pass
from gradweld.params.param import TrainedParam
from gradweld.params.traces import Traced
from gradweld.runtime.program import calls
from gradweld.runtime.program.batches import Batch
from gradweld.runtime.program.commands import (
    Call,
    Collective,
    Copy,
    Export,
    Outputs,
    ShareWeights,
    Slot,
    StepProgram,
    gathers,
)
from gradweld.runtime.program.inputs import Environment, InputReader
from gradweld.runtime.program.routes import Route, Router
from gradweld.runtime.program.skips import Verdict
from gradweld.runtime.program.status import DeviceStatus
from gradweld.runtime.program.sweeps import BoundPass, Places, merged
from gradweld.runtime.program.transfers import Reduction, Transfers, replicated, squares_of
from gradweld.runtime.program.values import Column, Values, identity, joined


def build(
    params: Sequence[TrainedParam], traced: Traced, backend: str, environment: Environment
) -> StepProgram:
    """The program for these consecutive parameters. A parameter without a format takes no part."""
    router = Router(traced, backend)
    batches: dict[Hashable, list[tuple[TrainedParam, Route]]] = {}
    for param in (param for param in params if param.format is not None):
        for route in router.routes(param, param.gradient_format):
            batches.setdefault(route.batch, []).append((param, route))
    routes = {route for batch in batches.values() for _, route in batch}
    devices = {route.format.device if route.asynchronous else None for route in routes}
    # Other stages and other devices are reached through the host, whatever the wait.
    device = devices.pop() if environment.stages == len(devices) == 1 else None
    builder = partial(_Builder, params, list(batches.values()), traced, environment)
    program = builder(device).build()
    # Ranks would gather only if the gates are open, so they must wait to learn that.
    if program.inputs.status.size and any(map(gathers, program.commands)):
        return builder(None).build()
    return program


class _Builder:
    def __init__(
        self,
        params: Sequence[TrainedParam],
        batches: Sequence[Sequence[tuple[TrainedParam, Route]]],
        traced: Traced,
        environment: Environment,
        device: torch.device | None,
    ) -> None:
        """`device` is where the values stay, or None for the host."""
        self.device = device
        self.count = count = len(params)
        self.environment = environment
        self.timeline = traced.planner.timeline
        self.alone = environment.group_size == environment.stages == 1
        self.values = values = Values()
        self.emit = values.emit
        self.places = Places(params, environment.tensor_starts)
        self.inputs = InputReader(count, environment, values, self.places)
        self.transfers = Transfers(values, environment.group_size, environment.stages)
        # By the key of a `Total`.
        self.totals: dict[Hashable, Slot] = {}
        first = params[0].number if params else 0
        self.batches = [Batch(each, first, values, self.inputs, self.totals) for each in batches]
        self.squares = self.column(0)
        self.verdict = Verdict(self.timeline.skips, values)
        # See `Outputs.failure` and `StepProgram.senders`.
        self.failure = Slot(0, 0)
        self.senders: list[int] = []
        self.status: DeviceStatus | None = None
        if device is not None and not self.alone:
            self.status = DeviceStatus(values, environment.group_size, self.inputs.slots.step)
            self.inputs.slots = self.inputs.slots._replace(status=self.status.inputs)

    def build(self) -> StepProgram:
        timeline, first_write = self.timeline, 0
        staged = {batch: self.places.stage(batch) for batch in self.batches}
        self.emit(*(copy for copies in staged.values() for copy in copies.values()))
        gathered = [
            (batch, row, *self.places.gather(batch, row))
            for batch in self.batches
            for row, route in enumerate(batch.routes)
            if route.on_rows
        ]
        self.emit(*(command for _, _, command, _ in gathered))
        owners = calls.owners_of(self.batches, self.environment.owners)
        self.count_active()
        for r in range(timeline.rounds):
            if timeline.skips and r == timeline.verdict:
                self.decide_skips()
            for each in calls.calls(self.batches, r, self.values, self.places, owners):
                self.call(each)
            if r == timeline.write:
                self.stop_if_a_call_failed()
                self.exports()
                first_write = len(self.values.commands)
            self.sweeps(r, staged)
            self.combine(r)
            if r == 0 and self.status is not None:
                self.close_gates_unless(self.status.agreed)
        self.store_units()
        for batch, row, command, written in gathered:
            gate = int(batch.each(batch.plan.gate)[row])
            self.emit(command._replace(places=written, condition=gate, writes_back=True))
        if stores := calls.stores(self.batches, self.places):
            self.emit(*stores)
        self.share_weights()
        outputs = self.outputs(on_host=self.device is None)
        self.emit()

        sharded = (batch.numbers for batch in self.batches if batch.placement.parts > 1)
        return StepProgram(
            self.values.commands,
            first_write,
            self.values.initial(),
            self.inputs.slots,
            outputs,
            self.places.temporaries,
            device=self.device,
            measures_norm=guard.NORM.key in self.totals,
            replicated=replicated(self.batches),
            messages=b"|".join(n.tobytes() for n in (*sharded, np.array([*owners.items()]))),
            senders=np.array(self.senders, np.int64),
        )

    def column(self, start: float) -> Column:
        return Column(self.values, self.values.constant(start).positions(self.count))

    def bound(self, batch: Batch, sweep: Pass) -> BoundPass:
        return BoundPass(batch, sweep, self.values, self.places)

    def count_active(self) -> None:
        """Counts this stage's active parameters. On several ranks, `combine` ends the count."""
        updating = [batch for batch in self.batches if not batch.plan.program.idle]
        for node, accumulates in (given.DIRECT, False), (given.ACCUMULATING, True):
            alike = (b for b in updating if b.plan.program.accumulates == accumulates)
            active = [batch.active.positions(len(batch.params)) for batch in alike]
            self.inputs.counts[node] = self.values.total("sum", active)

    def decide_skips(self) -> None:
        agreed = None if self.status is None else self.status.agreed
        if self.batches:
            self.verdict.decide(self.batches[0], self.batches[0].plan.program.finite, agreed)
        self.inputs.counts[given.SKIPPED] = self.verdict.fired

    def call(self, command: Call) -> None:
        if command.has_owners:
            self.failure = self.failure if self.failure.size else self.values.filled(1, 0)
            self.senders += [member.operands.active for member in command.members]
        elif command.call.joint and self.failure.size:
            # It writes state of its own, and so must know now.
            self.emit(Collective("group", "max", self.failure))
        self.emit(command._replace(failure=self.failure.start if self.failure.size else None))

    def stop_if_a_call_failed(self) -> None:
        if self.failure.size:
            self.emit(Collective("group", "max", self.failure))
            is_sound = self.values.apply("eq", self.failure, self.values.constant(0))
            self.verdict.ignore_unless(is_sound)
            self.close_gates_unless(is_sound)

    def exports(self) -> None:
        for batch in self.batches:
            if (sweep := batch.plan.exports) is not None:
                names = [k for k, node in batch.plan.program.outputs if node.extent is ELEMENT]
                members, gates = self.bound(batch, sweep).members(), batch.each(batch.plan.gate)
                self.emit(Export(names, sweep.kernel, members, gates.tolist()))

    def sweeps(self, r: int, staged: Mapping[Batch, Mapping[str, Copy]]) -> None:
        after, passes = [], []
        for batch in self.batches:
            if (sweep := batch.plan.rounds[r].sweep) is None:
                continue
            passes.append(self.bound(batch, sweep))
            stored = [sweep.streams[stream] for stream, _ in sweep.kernel.stores]
            for stream, copy in staged[batch].items():
                if stream in stored:
                    after.append(Copy(copy.targets, copy.sources, copy.active))
        self.emit(*merged([sweep for each in passes for sweep in each.sweeps()]), *after)
        for each in passes:
            each.fold()

    def combine(self, r: int) -> None:
        """Completes the round's reductions over the ranks, and forms its totals."""
        values, totals = self.values, dict[Any, tuple[Reduction, Slot]]()
        if r == 0:
            self.first_message()
            totals |= {node: ("sum", slot) for node, slot in self.inputs.counts.items()}
        sweeps = [(b, sweep) for b in self.batches if (sweep := b.plan.rounds[r].sweep)]
        done = [(b, n) for b, sweep in sweeps for n in sweep.reductions if n is not squares_of(b)]
        self.transfers.shards(done)
        for total in self.timeline.totals[r]:
            nothing, terms = values.constant(identity(total.op)), []
            for batch in (batch for batch in self.batches if batch.placement.counted):
                for node in (node for node in batch.plan.rounds[r].totals if node.attr == total):
                    term = values.apply(
                        "where",
                        batch.value(batch.plan.counts(node)),
                        batch.value(node.args[0]),
                        nothing,
                    )
                    terms.append(term.positions(len(batch.params)))
            totals[total] = total.op, values.total(total.op, terms)
        found = {key: slot for key, (_, slot) in totals.items()}
        if not self.alone and self.status is None:
            found = self.transfers.totals(totals, first=r == 0)
        for total, slot in found.items():
            if not isinstance(total, given.Total):
                self.inputs.counts[total] = slot
                continue
            if total.unscaled:
                scale = self.inputs.of_step(given.SCALE)
                slot = values.apply("mul", slot, values.apply("mul", scale, scale))
            # Programs may bring their terms of one sum with the scale or without.
            earlier = self.totals.get(total.key)
            self.totals[total.key] = slot if earlier is None else values.apply("add", earlier, slot)

    def first_message(self) -> None:
        for batch in self.batches:
            if (node := squares_of(batch)) is not None:
                self.squares.assign(batch.numbers, batch.active, batch.value(node))
        if not self.alone:
            own = self.squares.positions
            self.squares.positions = self.transfers.squares(self.batches, own, self.status)

    def close_gates_unless(self, condition: Slot) -> None:
        for batch in self.batches:
            for gate in batch.plan.program.gate, batch.plan.gate:
                batch.slots[gate] = self.values.apply("minimum", batch.value(gate), condition)
        # The verdict and the step's factors may be read before the write.
        self.emit()

    def store_units(self) -> None:
        """Writes the state that has one value for each unit."""
        copies = []
        for batch in self.batches:
            program = batch.plan.program
            states = {state.key: state.node for state in program.states}
            for key, node in (store for store in program.small_stores if states[store[0]].extent):
                old = states[key]
                kept = batch.stretched(
                    ir.apply("where", batch.plan.gate, node, old), old.extent or ()
                )
                places, active = self.places.of(batch, key), batch.each(program.active)
                copies.append(Copy(kept, places.tolist(), active.tolist()))
        if copies:
            self.emit(*copies)

    def share_weights(self) -> None:
        numbers, active = [], []
        for batch in (b for b in self.batches if given.WEIGHT in dict(b.plan.program.stores)):
            if rows := [row for row, param in enumerate(batch.params) if param.is_split]:
                numbers += batch.numbers[rows].tolist()
                active += batch.each(batch.plan.program.active)[rows].tolist()
        if numbers:
            self.senders += active
            agreed = None if self.status is None else self.status.agreed.start
            self.emit(ShareWeights(numbers, active, agreed))

    def outputs(self, on_host: bool) -> Outputs:
        values, count, rows = self.values, self.count, self.environment.counter_rows
        old = self.inputs.slots.counters.positions().reshape(len(rows), count)
        counters = {key: Column(values, old[row]) for key, row in rows.items()}
        moving, reports, gates = self.column(0), dict[Any, Column](), []
        for batch in self.batches:
            plan, numbers, gate = batch.plan, batch.numbers, batch.value(batch.plan.gate)
            gates.append(gate.positions())
            for key, node in plan.program.small_stores:
                if key in counters:
                    counters[key].assign(numbers, gate, batch.value(node))
            for key, node in plan.program.shared_stores:
                passed = ir.apply("and", plan.program.finite, plan.program.allowed)
                applied = ir.apply("and", passed, plan.program.gate)
                stored = ir.apply("and", applied, node.args[0])
                counters[key].assign(numbers, batch.value(stored), batch.value(node))
            if given.WEIGHT in dict(plan.program.stores):
                writes = gate if on_host else batch.active
                moving.assign(numbers, writes, writes)
            for name, node in (report for report in plan.reports if report[1].extent == SCALAR):
                column = reports.setdefault(name, self.column(math.nan))
                column.assign(numbers, batch.value(plan.measured(node)), batch.value(node))

        summary = [
            self.totals.get(guard.NORM.key, values.constant(0)).start,
            self.inputs.of_step(None).start,
            self.inputs.of_step(given.CALL_WEIGHT).start,
            self.inputs.counts[given.DIRECT].start,
            self.inputs.counts[given.ACCUMULATING].start,
            self.verdict.fired.start,
            values.total("sum", gates).start,
        ]
        new = joined([column.positions for column in counters.values()])
        new = self.verdict.moved(new, self.environment.run_cells) if self.batches else new
        parts = [np.array(summary), new, self.squares.positions]
        parts += [column.positions for column in reports.values()]
        heard = joined([]) if self.status is None else self.status.heard
        parts += [heard, self.failure.positions()]
        everything, slots = values.gathered(joined(parts)), list[Slot]()
        for part in parts:
            slots.append(Slot(slots[-1].range.stop if slots else everything.start, len(part)))
        named = dict(zip(reports, slots[3:-2], strict=True))
        weights = values.view(moving.positions)
        return Outputs(everything, slots[0], slots[1], slots[2], named, weights, *slots[-2:])
