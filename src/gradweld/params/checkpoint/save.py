"""Writing a state dict, in torch's layout."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from gradweld.compiler.plan import codecs
from gradweld.errors import RecipeError
from gradweld.interop.distributed import checkpoints
from gradweld.params.checkpoint import origin, vectors
from gradweld.params.checkpoint.format import is_buffer_key, listed_as
from gradweld.params.checkpoint.sealed import Sealed, SealedWhole
from gradweld.params.groups import Group, added_arguments, plainly
from gradweld.params.lent import is_unused
from gradweld.params.param import TrainedParam
from gradweld.params.progress import Progress
from gradweld.params.state import StateStore
from gradweld.params.table import PROGRESS, RULE
from gradweld.recipe.arguments import is_sequence
from gradweld.recipe.stages import Average
from gradweld.recipe.transform import show


def save(store: StateStore, progress: Progress) -> dict[str, Any]:
    table, request = store.table, checkpoints.request()
    if not store.like_torch:
        # A new optimizer will ask for it, also where `requires_grad` was turned on just now.
        # A weight that cannot be trained as it is must not keep the rest from being saved.
        with suppress(RecipeError):
            store.require_trainable()
    live_state = store.hand_out()
    # As in torch, a tensor that is listed twice goes by its last place.
    number_of = {tensor: number for number, tensor in enumerate(table.all_tensors())}
    # torch's Adagrad fails to load a dict whose first entry has no `step`.
    params = [param for param in table.params if param.tensor in live_state]
    params.sort(key=lambda param: param.is_reserved or not param.state)
    states = {param: _state(store, param, bool(request and request.is_whole)) for param in params}
    if request and table.settings.state_dtype is torch.int8:
        for param, state in states.items():
            vectors.widen(param, state, is_template=not progress.updates)
    numbered = {number_of[param.tensor]: state for param, state in states.items()}
    others = {k: v for k, v in live_state.items() if not (torch.is_tensor(k) or k in numbered)}
    names = {p: p.name if table.named else f"#{number_of[p.tensor]}" for p in table.params}
    run, describer = _run_text(store, progress, names), origin.Describer(table.recipe, store.traces)

    is_by_name = request is not None and not request.is_loading
    if request and request.is_loading:
        store.offered = {id(value): value for state in states.values() for value in state.values()}

    groups = []
    for live, group in zip(table.param_groups, table.groups, strict=True):
        saved = {key: plain(value) for key, value in live.items() if key != "params"}
        saved["params"] = [number_of[tensor] for tensor in live["params"]]
        kinds = {names[p]: _kind(store, describer, p, states.get(p, {})) for p in group.params}
        values = {k: plainly(live[k]) for k in added_arguments(group.definition) if k in live}
        made = origin.GroupOrigin(kinds, values, ramp=group.ramp)
        if preset := table.recipe.presets.get(group.position):
            made = made._replace(preset=preset.name, schedule=show(group.own_rate))
        own = origin.group_text(made)
        record = group.record() | {origin.KEY: [own, run]} | _rare(store, group, others, is_by_name)
        if is_by_name and "param_names" in saved:
            # torch puts the names in `params`, and would copy this list for each of them.
            saved["param_names"] = []
        if request and request.is_loading and group.params:
            _make_room(record, group)
        groups.append(saved | {PROGRESS: dict(vars(progress)), RULE: record})
    if not (everything := numbered | others):
        store.empty_template = everything
    return {"state": everything, "param_groups": groups}


def _make_room(record: dict[str, Any], group: Group) -> None:
    """`set_state_dict` is about to copy a whole dict into this one, and fails on any other key."""
    # It also looks for a tensor that shows the device, and some rules keep none.
    record["device"] = torch.zeros(1, device=group.params[0].tensor.device)
    # These are for format 1.
    record[origin.KEY] += [""] * 2 * len(group.params)
    record["extra_steps"] = 0


def _run_text(store: StateStore, progress: Progress, names: Mapping[TrainedParam, str]) -> str:
    table, allocator = store.table, store.allocator
    steps = allocator.counters[allocator.rows["step"]].max() if table.params else 0
    run = origin.RunOrigin(
        trained=dict.fromkeys(names.values(), 0),
        is_pipeline=store.team.topology.pipelined,
        seed=None if table.seed is None else int(table.seed),
        average=table.settings.average,
        applies_lr_scale=not store.like_torch,
        extra_steps=max(int(steps) - progress.updates, 0),
    )
    return origin.run_text(run)


def _kind(
    store: StateStore, describer: origin.Describer, param: TrainedParam, state: Mapping[Any, Any]
) -> origin.Kind:
    rule, signature = store.table.groups[param.group].definition, param.signature
    # A momentum that was set to 0 leaves its buffer behind, which a new optimizer need not ask for.
    idle = {each.key for each in rule.states(signature.ndim)}
    idle.difference_update(each.key for each in store.traces.states[signature])
    keys = (key for key in state if isinstance(key, str) and not codecs.is_blocked(key))
    return origin.Kind(
        tuple(sorted({listed_as(key) for key in keys if key not in idle})),
        any(getattr(value, "dtype", None) is torch.int8 for value in state.values())
        and any(map(codecs.is_blocked, state)),
        describer.view(signature),
        describer.transforms(signature),
        tuple(param.tensor.shape) if rule.opaque_state else None,
    )


def _rare(
    store: StateStore, group: Group, others: Mapping[Any, Any], is_by_name: bool
) -> dict[str, Any]:
    """A distributed checkpoint must hold every key of the dict that it is loaded into, so these
    are left out unless they say something."""
    keys = [key for param in group.params for key in _other_keys(store, param)]
    # `set_state_dict` can load only into parameters that are unfrozen already.
    released = [param.source for param in group.params if param.source.released and not is_by_name]
    given = (released and released[0].options) or {}
    rare = {
        "released": [parameter.name for parameter in released],
        "released_with": {k: plain(v) for k, v in given.items() if k in group.declared},
        "other_keys": list(dict.fromkeys([*others, *keys])),
    }
    return {key: value for key, value in rare.items() if value}


def plain(value: Any) -> Any:
    """A copy in built-in types and tensors, as `weights_only=True` needs. Objects stay shared."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if is_sequence(value):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def _state(store: StateStore, param: TrainedParam, is_whole: bool) -> dict[str, Any]:
    """Shares the tensors with the optimizer, as torch does, and a drop-in's used counters."""
    saved = dict(_shown(store, param))
    for key in saved.keys() & store.table.groups[param.group].definition.opaque_state:
        saved[key] = (SealedWhole if is_whole else Sealed).of(saved[key])
    for key in filter(is_buffer_key, saved):
        # A view would be saved with all the others that share its memory.
        saved[key] = saved[key].clone()
    for key in _taught(store, param) & saved.keys():
        # It may be the teacher's memory, which any load overwrites.
        saved[key] = saved[key].clone()
    if param.format is not None and not param.is_reserved:
        unused = is_unused(param)
        for key in param.format.specs.keys() & saved.keys():
            if key in store.allocator.rows and (unused or not store.like_torch):
                saved[key] = saved[key].clone()
            elif unused and saved[key] is param.state[key]:
                saved[key] = store.lent.lend(param, key)
    return saved


def _taught(store: StateStore, param: TrainedParam) -> set[str]:
    averages = store.table.recipe.averages
    own = (averages[position] for position in param.chain if position in averages)
    taught = (each for each in own if each.arguments["into"] is not None)
    return {each.definition.prefix(each.arguments) + Average.kept for each in taught}


def _shown(store: StateStore, param: TrainedParam) -> Mapping[str, Any]:
    """A parameter's entry in `optimizer.state`, which leaves out reserved state."""
    return store.state.get(param.tensor, {}) if param.is_reserved else param.state


def _other_keys(store: StateStore, param: TrainedParam) -> list[Any]:
    """The keys that other code, such as a wrapper, has put in the parameter's state."""
    if store.keys.issuperset(shown := _shown(store, param)):
        return []
    # A momentum that was set to 0 leaves its buffer behind.
    idle = {
        state.key for state in store.table.groups[param.group].definition.states(param.tensor.ndim)
    }
    own = store.keys | idle
    others = (key for key in shown if key not in own)
    return [key for key in others if not (codecs.is_blocked(key) or is_buffer_key(key))]
