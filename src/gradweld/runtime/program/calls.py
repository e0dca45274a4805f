"""Turning the calls of a round into commands: where their arguments are, and their results go."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping, Sequence
from typing import Any

from gradweld.compiler.ir import node as ir
from gradweld.compiler.ir.node import SCALAR, Node
from gradweld.compiler.plan.passes import in_kernel
from gradweld.runtime.program import arguments, owners
from gradweld.runtime.program.batches import Batch
from gradweld.runtime.program.commands import ArgumentSource, Call, CallMember, ShapedStore, Store
from gradweld.runtime.program.sweeps import BoundPass, Places
from gradweld.runtime.program.values import Values


def owners_of(batches: Sequence[Batch], ranks: int) -> dict[int, int]:
    """The rank that owns each parameter, by the parameter's place. Empty for a single rank."""

    def costs(batch: Batch) -> dict[int, int]:
        seen = [node.attr.view for each in batch.plan.rounds for node in each.calls]
        known = {f: sum(owners.cost(v, f.placement.shape) for v in seen) for f in {*batch.formats}}
        pairs = zip(batch.numbers.tolist(), batch.formats, strict=True)
        return {number: known[format] for number, format in pairs if seen}

    return owners.assign(map(costs, batches), ranks) if ranks > 1 else {}


def calls(
    batches: Sequence[Batch], r: int, values: Values, places: Places, owned: Mapping[int, int]
) -> list[Call]:
    """The round's calls, in dependency order. One on all parameters or on tuples is one command."""
    found: dict[Any, tuple[Any, list[CallMember], bool]] = {}
    needs: dict[Any, set[Any]] = {}
    for batch in batches:
        nodes = batch.plan.rounds[r].calls
        keys: dict[Node, Any] = {}
        for node in nodes:
            members = _members(batch, node, r, values, places)
            # The first round comes before the ranks know that they are making the same step.
            has_owners = (
                bool(owned) and r > 0 and not (node.attr.joint or batch.plan.program.together)
            )
            if has_owners:
                has_state = any(state.shaped for state in batch.plan.program.states)
                may_split = not (has_state or batch.plan.rounds[0].calls)
                members = [
                    m._replace(owner=owned[m.operands.number], may_split=may_split) for m in members
                ]
            is_common = node.attr.joint or node.attr.together
            key = (node.attr.together or node.attr.function) if is_common else (batch, node)
            found.setdefault(key, (node.attr, [], has_owners))[1].extend(members)
            needs.setdefault(key, set()).update(keys[n] for n in ir.walk(node.args) if n in keys)
            keys[node] = key
    # In layers, so that a common call comes after the earlier calls of all its batches.
    order, sorter = [], graphlib.TopologicalSorter(needs)
    places_in_line = {key: place for place, key in enumerate(found)}
    sorter.prepare()
    while ready := sorted(sorter.get_ready(), key=places_in_line.__getitem__):
        order += ready
        sorter.done(*ready)
    return [Call(*found[key]) for key in order]


def stores(batches: Sequence[Batch], places: Places) -> list[Store]:
    gates: dict[int, int] = {}
    for batch in batches:
        for _, result in batch.plan.program.shaped_stores:
            calls = places.of(batch, result.args[0]).tolist()
            gates.update(zip(calls, batch.each(batch.plan.gate).tolist(), strict=True))
    return [Store(gates)] if gates else []


def _members(batch: Batch, node: Node, r: int, values: Values, places: Places) -> list[CallMember]:
    plan = batch.plan
    this, results = plan.rounds[r], [n for n in plan.results if n.args[0] is node]
    sweep, gates = arguments.with_gate(this.calls[node], this.gate), batch.each(this.gate).tolist()
    read = [(n, places.of(batch, n).tolist()) for n in results if n in plan.read_by_kernels]
    kept = frozenset(n.attr.number for n in results if n in plan.passed_on)
    stored = [(state, n) for state, n in plan.program.shaped_stores if n.args[0] is node]
    sources = [_sources(batch, arg, node, places) for arg in node.args]
    members = [
        CallMember(
            operands,
            sweep.kernel,
            gates[row],
            [each[row] for each in sources],
            node.attr.arguments,
            int(places.of(batch, node)[row]),
            kept,
            [(n.attr, own[row]) for n, own in read],
            [
                ShapedStore(state, int(places.of(batch, state.key)[row]), n.attr.number)
                for state, n in stored
            ],
        )
        for row, operands in enumerate(BoundPass(batch, sweep, values, places).members())
    ]
    kernel = sweep.kernel
    if (storing := arguments.storing(kernel)) is None:
        return members
    for row, (member, route) in enumerate(zip(members, batch.routes, strict=True)):
        if route.backend != "torch" and not route.shaped and route.format.numel:
            own = [*member.operands.places, *places.new(len(kernel.results)).tolist()]
            operands = member.operands._replace(places=own)
            members[row] = member._replace(kernel=storing, operands=operands, backend=route.backend)
    return members


def _sources(batch: Batch, arg: Node, call: Node, places: Places) -> list[ArgumentSource]:
    if arg.extent == SCALAR:
        return [ArgumentSource("number", position) for position in batch.each(arg).tolist()]
    if arg.op == "stored":
        own = places.of(batch, arg.attr.key).tolist()
        return [ArgumentSource("state", place, arg.attr) for place in own]
    if not in_kernel(arg):
        own = places.of(batch, arg.args[0]).tolist()
        return [ArgumentSource("result", place, arg.attr.number) for place in own]
    return [ArgumentSource("tensor", [a for a in call.args if in_kernel(a)].index(arg))] * len(
        batch.params
    )
