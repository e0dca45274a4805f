"""Evaluating with the averaged weights."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from gradweld.engine.averages import spectral
from gradweld.engine.averages.followers import Followers
from gradweld.engine.step import Engine
from gradweld.errors import RecipeError
from gradweld.interop.signals import uninterrupted
from gradweld.interop.tensors import dtensor, pairs
from gradweld.interop.tensors.checks import is_freed
from gradweld.recipe.resolve import Recipe
from gradweld.runtime.scaling import GradientScale

Values = dict[torch.Tensor, torch.Tensor]


def averages(engine: Engine, name: str | None = None, wide: bool = False) -> Values:
    """A new tensor, for this rank's part, of each parameter and buffer that has this average.

    It has the type of the model's tensor or, with `wide`, that of the average.
    """
    if engine.swapped:
        if name not in (None, engine.shown):
            engine.refuse_if_swapped(f"reading the average {_chosen(engine.table.recipe, name)!r}")
        name = engine.shown
    else:
        name = _chosen(engine.table.recipe, name)
    engine.refresh(advance=False)
    found = _of_buffers(engine, name)
    found |= _of_parameters(engine, name, wide)
    if engine.table.model is not None and not engine.swapped:
        found |= spectral.fitted(engine.table.model, found)
    return found if wide else {tensor: value.to(tensor.dtype) for tensor, value in found.items()}


@contextmanager
def swapped_in(engine: Engine, name: str | None = None) -> Iterator[None]:
    engine.refuse_if_swapped("averaged()")
    values = averages(engine, name)
    live = {tensor: dtensor.local(tensor).detach().clone() for tensor in values}
    engine.shown = _chosen(engine.table.recipe, name)
    try:
        _swap(engine, values, swapped=True)
        del values
        with _keeping_state_dicts(engine.table.model, live):
            yield
    finally:
        try:
            _swap(engine, live, swapped=False)
        finally:
            # A Ctrl-C can arrive just before `_swap` starts to hold it back.
            if engine.swapped:
                _swap(engine, live, swapped=False)


def model_state(engine: Engine, name: str | None = None, wide: bool = False) -> dict[str, Any]:
    table = engine.table
    engine.team.topology.wrappers.reshard()
    if table.model is not None:
        state = table.model.state_dict(keep_vars=True)
    elif table.named:
        state = {key: p.tensor for p in table.parameters for key in p.names}
    else:
        raise RecipeError("averaged_state_dict() needs names. Give the optimizer the model itself")
    values = averages(engine, name, wide)
    # A frozen model may be most of the memory, and does not change.
    constant = {p.tensor for p in table.parameters if not p.tensor.requires_grad}
    constant.update(parameter.tensor for parameter in table.frozen)
    constant -= {tensor for teacher in table.recipe.teachers for tensor in teacher.parameters()}
    for key, value in state.items():
        if not isinstance(value, torch.Tensor):
            continue
        if value not in values and value not in constant:
            values[value] = dtensor.local(value).detach().clone()
        is_own = value in values
        state[key] = dtensor.like(value, values[value].contiguous()) if is_own else value.detach()
    return state


def _chosen(recipe: Recipe, name: str | None) -> str | None:
    """Without a name: the average that has none, or else the recipe's first."""
    known = recipe.average_names
    if not known:
        raise RecipeError("the recipe keeps no average. Add gw.ema(0.999) at its end")
    if name is None:
        return None if None in known else known[0]
    if name not in known:
        names = ", ".join("one without a name" if each is None else repr(each) for each in known)
        raise RecipeError(f"the recipe has no average named {name!r}. It has {names}")
    return name


def _of_parameters(engine: Engine, name: str | None, wide: bool) -> Values:
    table = engine.table
    views = engine.store.traces.views(name)
    params = [param for param in table.params if views.programs[param.signature] and param.state]
    if engine.swapped:
        return {param.tensor: dtensor.local(param.tensor).detach().clone() for param in params}
    engine.store.require(params)
    program = engine.executors.program(table.params, views, "torch", alone=True)
    executor = engine.executors.executor(table.params, program)
    executor.start([None] * len(table.params), engine.progress.updates, engine.progress.held_weight)
    # The program only exports, so there is nothing to write.
    executor.measure(GradientScale(None, 1.0, 1.0, scaled=True, needs_weight=False), 1, None)
    found = {}
    for number, _, part in executor.buffers.exports:
        param = table.params[number]
        if param.is_split:
            part = dtensor.whole(dtensor.like(param.distributed, part.contiguous()))
        found[param.tensor] = (
            part if wide and not param.tensor.is_complex() else pairs.like(param.tensor, part)
        )
    return found


def _of_buffers(engine: Engine, name: str | None) -> Values:
    found, transforms = Values(), engine.table.recipe.transforms
    if (followers := engine.observer(Followers)) is None:
        return found
    for each in followers.buffers:
        if transforms[each.position].arguments["name"] == name and not each.is_off:
            values = each.averages if each.mass and not engine.swapped else each.live
            found |= {
                b.tensor: v.detach().clone() for b, v in zip(each.buffers, values, strict=True)
            }
    return found


@contextmanager
def _keeping_state_dicts(model: nn.Module | None, values: Values) -> Iterator[None]:
    """A state dict shares the model's memory. One that outlives the block gets a copy."""
    aliases: list[weakref.ref[torch.Tensor]] = []

    def note(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for key, tensor in _own_tensors(module):
            if tensor in values and (alias := state.get(prefix + key)) is not None:
                aliases.extend([weakref.ref(alias)] * (alias is not tensor))

    with ExitStack() as stack:
        for module in model.modules() if model is not None else ():
            stack.enter_context(module.register_state_dict_post_hook(note))  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            for alias in filter(torch.is_tensor, (reference() for reference in aliases)):
                part = dtensor.local(alias)
                part.data = part.clone()


def _own_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    options = {"recurse": False, "remove_duplicate": False}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]  # type: ignore[arg-type]


def _swap(engine: Engine, values: Values, swapped: bool) -> None:
    with uninterrupted(), torch.no_grad():
        engine.team.topology.wrappers.reshard()
        unfit = {t for t, v in values.items() if is_freed(t) or dtensor.local(t).shape != v.shape}
        for tensor, value in values.items():
            if tensor not in unfit:
                dtensor.local(tensor).copy_(value)
        torch.autograd.graph.increment_version(list(values))
        torch.clear_autocast_cache()
        engine.swapped = swapped
        for observer in engine.observers:
            observer.swapped()
    for param in (param for param in engine.table.params if param.tensor in unfit):
        raise RecipeError(
            f"{param.name} was freed or reshaped inside averaged(), so its live values are lost. "
            "All others are restored"
        )
