"""What each rank holds, computes and receives in a usual step. It follows from the shapes alone."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from gradweld.compiler import views
from gradweld.compiler.ir.node import ELEMENT, SCALAR, Node
from gradweld.compiler.ir.program import GRADIENT, OWN_SHAPE, WEIGHT
from gradweld.compiler.plan.passes import Plan, in_kernel, real_type
from gradweld.compiler.trace.frame import Variant
from gradweld.interop.distributed.collectives import Vector
from gradweld.interop.tensors import dtensor, layout
from gradweld.params import state_dtypes
from gradweld.params.param import StateSpec, TrainedParam
from gradweld.params.state import StateStore
from gradweld.runtime.program import owners

# Replicated weights and state; replicated weights under `shard_state`; weights sharded by rows.
Layout = Literal["DDP", "DDP, shard_state", "FSDP2"]
LAYOUTS: tuple[Layout, ...] = ("DDP", "DDP, shard_state", "FSDP2")


@dataclass
class Loads:
    """Each has an entry for each rank."""

    # In bytes.
    state: Vector
    # In the units of `owners.cost`.
    work: Vector
    # The bytes that the update brings in, beside the gradients' own traffic and a few numbers.
    traffic: Vector


class _Tensor(NamedTuple):
    param: TrainedParam
    specs: dict[str, StateSpec]
    plan: Plan

    @property
    def shape(self) -> tuple[int, ...]:
        return self.param.placement.shape

    @property
    def calls(self) -> list[Node]:
        return [node for each in self.plan.rounds for node in each.calls if not node.attr.joint]

    @property
    def cost(self) -> int:
        return sum(owners.cost(node.attr.view, self.shape) for node in self.calls)


def loads(store: StateStore, ranks: int, kind: Layout) -> Loads:
    tensors, result = list(_tensors(store)), Loads(*np.zeros((3, ranks)))
    groups: dict[Hashable, dict[int, int]] = {}
    for each in (each for each in tensors if each.calls):
        groups.setdefault(each.plan, {})[each.param.number] = each.cost
    owner_of = owners.assign(groups.values(), ranks)
    for each in tensors:
        is_opaque = store.table.groups[each.param.group].definition.opaque_state
        is_divided = kind != "DDP" and bool(each.shape) and not (is_opaque and kind != "FSDP2")
        for spec in (spec for spec in each.specs.values() if spec.extent != SCALAR):
            divides = is_divided and spec.extent in (ELEMENT, OWN_SHAPE)
            result.state += _bytes(spec) * _shares(spec.placement.shape, ranks, divides)
        shares = _shares(each.shape, ranks, is_divided)
        if kind == "DDP, shard_state":
            result.traffic += each.param.tensor.nbytes * (1 - shares)
        if each.calls and is_divided and _stays(each, ranks):
            result.work += each.cost * shares
        elif each.calls:
            result.work[owner := owner_of[each.param.number]] += each.cost
            _add_transfers(result.traffic, each, owner, is_divided)
    return result


def _tensors(store: StateStore) -> Iterator[_Tensor]:
    traced = store.traces.of(Variant())
    for param in (param for param in store.table.params if not param.source.is_constant):
        strides, states = layout.dense(param.local), store.traces.states[param.signature]
        specs = state_dtypes.specs(param, strides, states, store.table.settings)
        dtypes = dict.fromkeys([WEIGHT, GRADIENT], param.local.dtype)
        dtypes |= {key: spec.dtype for key, spec in specs.items() if spec.extent != SCALAR}
        program = traced.programs[param.signature][0]
        yield _Tensor(param, specs, traced.planner.plan(program, tuple(dtypes.items())))


def _add_transfers(traffic: Vector, each: _Tensor, owner: int, is_divided: bool) -> None:
    """An owner gets what it lacks of each argument, and the others their part of each result."""
    real, plan = real_type(each.param.local.dtype), each.plan
    arguments = [arg for node in each.calls for arg in node.args]
    size = math.prod(each.shape)
    states = [each.specs[arg.attr.key] for arg in arguments if arg.op == "stored"]
    stored = [each.specs[state.key] for state, _ in plan.program.shaped_stores]
    given = [(each.shape, size * real.itemsize)] * sum(map(in_kernel, arguments))
    made = [(each.shape, size * (n.attr.dtype or real).itemsize) for n in plan.read_by_kernels]
    for shape, count in given + [(spec.placement.shape, _bytes(spec)) for spec in states]:
        traffic[owner] += count * (1 - _shares(shape, len(traffic), is_divided)[owner])
    for shape, count in made + [(spec.placement.shape, _bytes(spec)) for spec in stored]:
        shares = _shares(shape, len(traffic), is_divided)
        shares[owner] = 0
        traffic += count * shares


def _stays(each: _Tensor, ranks: int) -> bool:
    """Whether every rank's rows are whole matrices, on which it can run the calls itself."""
    bounds, rest = dtensor.row_bounds(each.shape[0], ranks), [slice(0, n) for n in each.shape[1:]]
    regions = [(slice(start, stop), *rest) for start, stop in pairwise(bounds)]
    found = (
        views.within(n.attr.view, each.shape, region) for n in each.calls for region in regions
    )
    return not any(state.shaped for state in each.plan.program.states) and None not in found


def _shares(shape: tuple[int, ...], ranks: int, is_divided: bool) -> Vector:
    if not (is_divided and shape[0]):
        return np.ones(ranks)
    return np.diff(dtensor.row_bounds(shape[0], ranks)) / shape[0]


def _bytes(spec: StateSpec) -> int:
    return math.prod(spec.placement.shape) * spec.dtype.itemsize


def described(store: StateStore, planned: int | None) -> Iterator[str]:
    """For `planned` ranks in each layout, or else for each of the ranks that there are."""
    rows: dict[str, tuple[float, float, float]]
    if planned is not None:
        yield f"On {planned:,} ranks, the most that any has (derived from the shapes)"
        rows = {kind: _most(loads(store, planned, kind)) for kind in LAYOUTS}
    else:
        kind = LAYOUTS[2 if store.table.sharded else int(store.table.has_split)]
        found = loads(store, store.team.topology.group.size, kind)
        yield (
            "Each rank" + " (derived as if all weights were sharded by rows)" * store.table.sharded
        )
        columns = zip(found.state, found.work / (found.work.sum() or 1), found.traffic, strict=True)
        rows = {f"rank {rank}": row for rank, row in enumerate(columns)}
        rows = rows if len(rows) <= 8 else {"the most": _most(found)}
    yield f"  {'':<18}{'state':>10}{'matrix work':>14}{'receives':>12}"
    for name, (state, work, traffic) in rows.items():
        yield f"  {name:<18}{_size(state):>10}{work:>14.1%}{_size(traffic):>12}"


def _most(found: Loads) -> tuple[float, float, float]:
    return found.state.max(), found.work.max() / (found.work.sum() or 1), found.traffic.max()


def _size(count: float) -> str:
    power = min(int(math.log10(max(count * 1.0005, 1))) // 3, 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
