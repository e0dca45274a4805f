"""Evaluating with the averaged weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradweld.engine import Engine
from gradweld.errors import RecipeError
from gradweld.execute import prepare
from gradweld.execute.signals import uninterrupted
from gradweld.scaling import GradientScale
from gradweld.tensors import dtensor, pairs
from gradweld.tensors.checks import is_freed


def averages(engine: Engine) -> dict[torch.Tensor, torch.Tensor]:
    """A new tensor, for this rank's part, of each parameter that has an average."""
    table = engine.table
    if not any(t.definition.view for t in table.recipe.transforms.values()):
        raise RecipeError("the recipe keeps no average. Add gw.ema(0.999) at its end")
    engine.refresh(advance=False)
    views = table.traces.views()
    params = [param for param in table.params if views.programs[param.signature] and param.state]
    if engine.swapped:
        return {param.tensor: dtensor.local(param.tensor).detach().clone() for param in params}
    table.require(params)
    program = prepare.program(table, table.params, views, "torch", alone=True)
    executor = prepare.executor(table, table.params, program)
    executor.start([None] * len(table.params), table.progress.updates, table.progress.held_weight)
    # The program only exports, so there is nothing to write.
    executor.measure(GradientScale(None, 1.0, scaled=True, needs_weight=False), 1, None)
    found = {}
    for number, _, part in executor.buffers.exports:
        param = table.params[number]
        if param.is_split:
            part = dtensor.whole(dtensor.like(param.distributed, part.contiguous()))
        found[param.tensor] = pairs.like(param.tensor, part)
    return found


@contextmanager
def swapped_in(engine: Engine) -> Iterator[None]:
    engine.refuse_if_swapped("averaged()")
    values = averages(engine)
    live = {tensor: dtensor.local(tensor).detach().clone() for tensor in values}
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
    table = engine.table
    table.topology.wrappers.reshard()
    if table.model is not None:
        state = table.model.state_dict(keep_vars=True)
    elif table.named:
        state = {name: p.tensor for p in table.parameters for name in p.names}
    else:
        raise RecipeError("averaged_state_dict() needs names. Give the optimizer the model itself")
    values = averages(engine)
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            state[name] = (
                dtensor.like(value, values[value].contiguous())
                if value in values
                else value.detach()
            )
    return state


def _swap(engine: Engine, values: dict[torch.Tensor, torch.Tensor], swapped: bool) -> None:
    with uninterrupted(), torch.no_grad():
        engine.table.topology.wrappers.reshard()
        unfit = {t for t, v in values.items() if is_freed(t) or dtensor.local(t).shape != v.shape}
        for tensor, value in values.items():
            if tensor not in unfit:
                dtensor.local(tensor).copy_(value)
        torch.autograd.graph.increment_version(list(values))
        torch.clear_autocast_cache()
        engine.swapped = swapped
    for param in (param for param in engine.table.params if param.tensor in unfit):
        raise RecipeError(
            f"{param.name} was freed or reshaped inside averaged(), so its live values are lost. "
            "All others are restored"
        )
