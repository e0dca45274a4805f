"""Evaluating with the averaged weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gradweld.errors import RecipeError
from gradweld.ir.program import CALL_WEIGHT
from gradweld.launch import routes
from gradweld.launch.run import Run
from gradweld.plan.passes import Planner
from gradweld.plan.timeline import Timeline
from gradweld.ranks import shards
from gradweld.step.engine import Engine
from gradweld.step.interrupts import uninterrupted
from gradweld.step.marks import is_freed


def averages(engine: Engine) -> dict[torch.Tensor, torch.Tensor]:
    """A new tensor, for this rank's part, of each parameter that has an average."""
    roster = engine.roster
    if not any(t.definition.view for t in roster.recipe.transforms.values()):
        raise RecipeError("the recipe keeps no average. Add gw.ema(0.999) at its end")
    inputs = engine.inputs(advance=False)
    inputs.shared[CALL_WEIGHT.attr] = np.float64(1)
    views = {s: view for s in roster.programs.states if (view := roster.programs.view(s))}
    slots = [slot for slot in roster.slots if slot.signature in views and slot.state]
    if engine.swapped:
        return {slot.tensor: slot.local.detach().clone() for slot in slots}
    planner = Planner(Timeline(views.values(), late_scale=False))
    for slot in slots:
        roster.conform(slot)
    ways = [routes.route(slot, views[slot.signature], None, planner, "torch") for slot in slots]
    run = Run(routes.batches(slots, ways), (), planner.timeline)
    with torch.no_grad(), np.errstate(all="ignore"):
        run.memory.bind(())
        run.measure(inputs)
    return {item.tensor: part.to(item.tensor.dtype) for item, _, part in run.exports}


@contextmanager
def swapped_in(engine: Engine) -> Iterator[None]:
    engine.refuse_if_swapped("averaged()")
    values = averages(engine)
    live = {tensor: shards.local(tensor).detach().clone() for tensor in values}
    try:
        _swap(engine, values, swapped=True)
        del values
        yield
    finally:
        try:
            _swap(engine, live, swapped=False)
        finally:
            # A Ctrl-C can arrive just before `_swap` starts to hold it back.
            if engine.swapped:
                _swap(engine, live, swapped=False)


def model_state(engine: Engine) -> dict[str, Any]:
    roster = engine.roster
    roster.peers.wrappers.reshard()
    if roster.model is not None:
        state = roster.model.state_dict(keep_vars=True)
    elif roster.named:
        state = {name: p.tensor for p in roster.parameters for name in p.names}
    else:
        raise RecipeError("averaged_state_dict() needs names. Give the optimizer the model itself")
    values = averages(engine)
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            state[name] = (
                shards.like(value, values[value].contiguous())
                if value in values
                else value.detach()
            )
    return state


def _swap(engine: Engine, values: dict[torch.Tensor, torch.Tensor], swapped: bool) -> None:
    with uninterrupted(), torch.no_grad():
        engine.roster.peers.wrappers.reshard()
        unfit = {t for t, v in values.items() if is_freed(t) or shards.local(t).shape != v.shape}
        for tensor, value in values.items():
            if tensor not in unfit:
                shards.local(tensor).copy_(value)
        torch.autograd.graph.increment_version(list(values))
        torch.clear_autocast_cache()
        engine.swapped = swapped
    for slot in (slot for slot in engine.roster.slots if slot.tensor in unfit):
        raise RecipeError(
            f"{slot.name} was freed or reshaped inside averaged(), so its live values are lost. "
            "All others are restored"
        )
