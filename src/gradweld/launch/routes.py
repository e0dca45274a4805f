"""Choosing, for each tensor, its plan, its back end and the batch that it joins."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gradweld.ir.node import BLOCK, ELEMENT
from gradweld.ir.program import GRADIENT, PARTNER, PARTNER_REST, WEIGHT, Program
from gradweld.launch import backends, layout, tiles
from gradweld.launch.batch import Batch
from gradweld.launch.item import Item
from gradweld.launch.layout import Strides
from gradweld.launch.spaces import HOST, Device, Host
from gradweld.plan import codecs, formats
from gradweld.plan.passes import Plan, Planner
from gradweld.ranks import shards


class Route(NamedTuple):
    plan: Plan
    backend: str
    space: Host
    # The layout of a tensor that needs a shaped batch.
    strides: Strides | None
    # Why the tensor is off the fast path, if it is.
    detour: str | None


def route(
    item: Item, program: Program, gradient: torch.Tensor | None, planner: Planner, backend: str
) -> Route:
    weight = item.local
    streams = {WEIGHT: weight, GRADIENT: weight if gradient is None else gradient}
    keys = [state.key for state in program.states if state.extent is ELEMENT]
    keys += [*map(codecs.scale_key, keys), *(key for key, _ in codecs.RESTS.values())]
    streams |= {key: shards.local(item.state[key]) for key in keys if key in item.state}
    if item.partner is not None:
        streams[PARTNER] = item.partner.local
        if item.partner.rest is not None:
            streams[PARTNER_REST] = shards.local(item.partner.rest)
    plan = planner.plan(program, tuple((name, t.dtype) for name, t in streams.items()))
    chosen, detour = backends.choose(backend, item)
    space = Device(weight.device) if chosen == "triton" else HOST
    strides = layout.dense(weight)
    # Whether the elements lie as they do in the whole tensor, with nothing in between.
    in_order = weight.is_contiguous() and weight.shape[1:] == item.tensor.shape[1:]
    shaped = plan.has_units or (plan.has_index and not in_order)
    if plan.has_blocks:
        shaped |= weight.ndim > 1 and formats.rows_of(weight.shape)[1] % BLOCK > 0
        shaped |= not weight.is_contiguous()
    if chosen != "torch":
        for name, tensor in streams.items():
            if not (codecs.is_blocked(name) or layout.lies_as(tensor, strides)):
                problem = "is strided" if name == WEIGHT else "lies otherwise than the weight"
                detour = detour or f"{name} {problem}, and is copied on each step"
        if shaped and not weight.numel():
            chosen = "torch"
        elif shaped and (obstacle := _obstacle(plan, item, strides)):
            chosen, detour = "torch", f"{obstacle}, so it runs in torch"
            if backend != "auto":
                warnings.warn(f"backend={backend!r}, {item.name}: {detour}", stacklevel=2)
    lines = strides if shaped else None
    if chosen == "triton":
        walks = (tiles.walk_of(sweep.kernel, item, lines) for sweep in plan.passes)
        chosen, failure = backends.vet(backend, item, walks)
        detour = failure or detour
    return Route(plan, chosen, space, lines, detour)


def _obstacle(plan: Plan, item: Item, strides: Strides) -> str | None:
    for kernel in (sweep.kernel for sweep in plan.passes):
        axes = tiles.axes_of(kernel, item, strides)
        if not tiles.worth_tiling(axes):
            return "its rows are too short to tile"
        if kernel.blocked and not tiles.keeps_blocks(axes, item):
            return "the blocks of its int8 state do not lie along its lines in memory"
    return None


def batches(items: Sequence[Item], routes: Sequence[Route]) -> list[Batch]:
    members: dict[tuple[object, ...], tuple[Route, list[Item]]] = {}
    for item, way in zip(items, routes, strict=True):
        key: tuple[object, ...] = (
            way.plan,
            way.backend,
            item.local.device,
            item.parts,
            item.counted,
        )
        if way.strides is not None:
            key += (way.strides, item.tensor.shape, repr(item.region))
        members.setdefault(key, (way, []))[1].append(item)
    return [
        Batch(way.plan, each, way.backend, way.strides, way.space) for way, each in members.values()
    ]
