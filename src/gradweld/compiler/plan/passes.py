"""Cutting one program into passes. A value that two passes need is recomputed, not stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import ELEMENT, Node
from gradweld.compiler.ir.program import SCALE, TRUE, WEIGHT, Program
from gradweld.compiler.plan import codecs, factors, guard, kernel
from gradweld.compiler.plan.kernel import Pass
from gradweld.compiler.plan.timeline import Timeline, round_at

Dtypes = tuple[tuple[str, torch.dtype], ...]


@dataclass(frozen=True, eq=False)
class Round:
    # Whether a parameter's work in this round is done at all.
    gate: Node
    # Functions that run in torch before the pass, each with the pass that gives its tensors.
    calls: dict[Node, Pass]
    sweep: Pass | None
    totals: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    program: Program
    rounds: tuple[Round, ...]
    write: int
    # Whether a parameter's stores happen.
    gate: Node
    # Gives the outputs that are whole tensors, just before the write.
    exports: Pass | None

    @property
    def passes(self) -> list[Pass]:
        return [r.sweep for r in self.rounds if r.sweep is not None]

    @cached_property
    def streams(self) -> list[str]:
        """The names of all that it reads or writes element by element."""
        loads = [node.attr for node in ir.walk(self.program.roots) if node.op == "load"]
        return list(dict.fromkeys([*loads, *(name for name, _ in self.program.stores)]))

    @cached_property
    def reports(self) -> list[tuple[Any, Node]]:
        """The outputs that transforms asked for, as against the guard's."""
        return [(name, node) for name, node in self.program.outputs if isinstance(name, tuple)]

    @cached_property
    def results(self) -> list[Node]:
        """The results of its calls."""
        return [node for node in ir.walk(self.program.roots) if node.op == "result"]

    @cached_property
    def read_by_kernels(self) -> set[Node]:
        """The results that must be given their parameter's shape."""
        passes = [*self.passes, *(p for r in self.rounds for p in r.calls.values()), self.exports]
        return {s for each in passes if each for s in each.streams if isinstance(s, Node)}

    @cached_property
    def passed_on(self) -> set[Node]:
        """The results that a later call takes as they are."""
        return {arg for r in self.rounds for call in r.calls for arg in call.args}

    def counts(self, total: Node) -> Node:
        """Whether a parameter adds its term to this total.

        In a call of weight 0 there is no gradient to speak of, not even what an L2 term adds to it.
        """
        active = self.program.active
        return ir.apply("and", active, self.program.gate) if SCALE in ir.walk([total]) else active

    def measured(self, node: Node) -> Node:
        """Whether all the passes that a small value depends on were made."""
        under, condition = set(ir.walk([node], lambda n: n.op != "total")), self.program.active
        for sweep in (sweep for sweep in self.passes if not under.isdisjoint(sweep.reductions)):
            condition = ir.apply("and", condition, sweep.scalars[0])
        return condition

    @cached_property
    def has_blocks(self) -> bool:
        return any(map(codecs.is_blocked, self.streams))

    @cached_property
    def has_units(self) -> bool:
        return any(node.extent for node in ir.walk(self.program.roots))

    @cached_property
    def has_index(self) -> bool:
        return any(node.op == "index" for node in ir.walk(self.program.roots))


class Planner:
    """Plans the programs of one timeline, each once for each mix of dtypes."""

    def __init__(self, timeline: Timeline, stochastic: bool = False) -> None:
        self._stochastic = stochastic
        self.timeline = timeline
        self._plans: dict[tuple[Program, Dtypes], Plan] = {}

    def plan(self, program: Program, dtypes: Dtypes) -> Plan:
        found = self._plans.get((program, dtypes))
        if found is None:
            types = dict(dtypes)
            real = real_type(types[WEIGHT])
            fitted = guard.with_bounds(program, real is torch.float32)
            fitted = fitted.rewritten(factors.in_two_parts) if real is torch.float32 else fitted
            found = _plan(codecs.coded(fitted, types, self._stochastic), self.timeline, real, types)
            self._plans[program, dtypes] = found
        return found


def in_kernel(argument: Node) -> bool:
    """Whether a kernel must compute this argument of a call."""
    return argument.extent is ELEMENT and argument.op not in ("stored", "result")


def real_type(weight: torch.dtype) -> torch.dtype:
    """The type of the arithmetic on a weight."""
    return torch.float64 if weight is torch.float64 else torch.float32


def _plan(
    program: Program, timeline: Timeline, real: torch.dtype, dtypes: Mapping[str, torch.dtype]
) -> Plan:
    times = timeline.times(program)
    write = timeline.write_round(program, times)
    placed = _place_reductions(program, timeline, times, write)

    def tensors(nodes: list[Node]) -> Pass:
        return kernel.build(real, dtypes, results=[n for n in nodes if n.extent is ELEMENT])

    # The guard's verdict is known after round 0.
    passed = ir.apply("and", program.active, program.finite)
    allowed = passed if program.allowed is TRUE else ir.apply("and", passed, program.allowed)
    writes = ir.apply("and", allowed, program.gate)
    rounds = []
    for r in range(timeline.rounds):
        reductions = [node for node in times if placed.get(node) == r]
        stores = program.stores if r == write else ()
        gate = (allowed if r >= timeline.verdict else passed) if r else program.active
        sweep = kernel.build(
            real, dtypes, stores=stores, reductions=reductions, gate=writes if stores else gate
        )
        calls = [n for n in times if n.op == "call" and times[n] == 2 * r]
        rounds.append(
            Round(
                gate=gate,
                calls={node: tensors(list(filter(in_kernel, node.args))) for node in calls},
                sweep=sweep if stores or reductions else None,
                totals=tuple(n for n in times if n.op == "total" and times[n] == 2 * r + 2),
            )
        )
    exports = tensors([node for _, node in program.outputs])
    return Plan(program, tuple(rounds), write, writes, exports if exports.kernel.results else None)


def _place_reductions(
    program: Program, timeline: Timeline, times: dict[Node, int], write: int
) -> dict[Node, int]:
    """Gives each reduction the round, among those in time, in which it reads the least anew."""
    # The last round whose pass may still produce each node. Outputs may ride with the write.
    deadlines = {node: write for _, node in program.outputs}
    for node in program.write_inputs:
        deadlines[node] = write - 1
    for node in reversed(times):
        deadline = deadlines[node]
        if node.op == "total":
            deadline = timeline.round_of(node.attr)
        elif node.op == "call":
            deadline = times[node] // 2 - 1
        elif ir.sweeps(node):
            # Its arguments must be there in time whichever round it gets.
            deadline = round_at(times[node.args[0]]) - 1
        for arg in node.args:
            deadlines[arg] = min(deadlines.get(arg, deadline), deadline)
    for node in ir.walk(n for _, n in program.outputs if n.extent is ELEMENT):
        deadlines[node] = min(deadlines[node], write - 1)

    reads: list[set[Node]] = [set() for _ in range(timeline.rounds)]
    reads[write] = _streams([node for _, node in program.stores])
    windows = {
        node: range(times[node] // 2, max(deadlines[node], times[node] // 2) + 1)
        for node in times
        if ir.sweeps(node)
    }
    placed: dict[Node, int] = {}
    for node in sorted(windows, key=lambda node: len(windows[node])):
        streams = _streams(list(node.args))
        # Between equals, the pass with less to sum, so that none is bound by its arithmetic.
        load = [list(placed.values()).count(r) * (r != write) for r in range(timeline.rounds)]
        costs = {
            r: (len(streams - reads[r]), load[r] * bool(streams - reads[r])) for r in windows[node]
        }
        placed[node] = min(costs, key=costs.__getitem__)
        reads[placed[node]] |= streams
    return placed


def _streams(roots: list[Node]) -> set[Node]:
    return {node for node in ir.walk(roots, kernel.inside) if node.op in ("load", "result")}
