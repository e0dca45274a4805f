"""Writing a state dict, in torch's layout."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gradweld.compiler.plan import codecs
from gradweld.params.checkpoint import views
from gradweld.params.checkpoint.format import is_buffer_key
from gradweld.params.checkpoint.sealed import Sealed
from gradweld.params.lent import is_unused
from gradweld.params.param import TrainedParam
from gradweld.params.progress import Progress
from gradweld.params.state import StateStore
from gradweld.params.table import PROGRESS, RULE
from gradweld.recipe.arguments import is_sequence


def save(store: StateStore, progress: Progress) -> dict[str, Any]:
    table, live_state, allocator = store.table, store.hand_out(), store.allocator
    # As in torch, a tensor that is listed twice goes by its last place.
    number_of = {tensor: number for number, tensor in enumerate(table.all_tensors())}
    # torch's Adagrad fails to load a dict whose first entry has no `step`.
    params = [param for param in table.params if param.tensor in live_state]
    params.sort(key=lambda param: param.is_reserved or not param.state)
    state = {number_of[param.tensor]: _state(store, param) for param in params}
    steps = allocator.counters[allocator.rows["step"]].max() if table.params else 0
    others = {k: v for k, v in live_state.items() if not (torch.is_tensor(k) or k in state)}
    groups = []
    for live, group in zip(table.param_groups, table.groups, strict=True):
        saved = {key: plain(value) for key, value in live.items() if key != "params"}
        saved["params"] = [number_of[tensor] for tensor in live["params"]]
        coded = [p.name for p in group.params if any(map(codecs.is_blocked, _shown(store, p)))]
        for param in group.params:
            name = param.name if table.named else f"#{number_of[param.tensor]}"
            coded += views.notes(name, param.tensor.ndim, store.traces.states[param.signature])
        keys = [key for param in group.params for key in _other_keys(store, param)]
        released = [param.source for param in group.params if param.source.released]
        given = (released and released[0].options) or {}
        rare = {
            "released": [parameter.name for parameter in released],
            "released_with": {k: plain(v) for k, v in given.items() if k in group.declared},
            "extra_steps": max(int(steps) - progress.updates, 0),
            "other_keys": list(dict.fromkeys([*others, *keys])),
        }
        # A distributed checkpoint must hold every key of the dict that it is loaded into, so keys
        # that older checkpoints lack are left out unless they say something.
        record = group.record() | {"int8": coded} | {k: v for k, v in rare.items() if v}
        groups.append(saved | {PROGRESS: dict(vars(progress)), RULE: record})
    return {"state": state | others, "param_groups": groups}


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


def _state(store: StateStore, param: TrainedParam) -> dict[str, Any]:
    """Shares the tensors with the optimizer, as torch does, and a drop-in's used counters."""
    saved = dict(_shown(store, param))
    for key in saved.keys() & store.table.groups[param.group].definition.opaque_state:
        saved[key] = Sealed.of(saved[key])
    for key in filter(is_buffer_key, saved):
        # A view would be saved with all the others that share its memory.
        saved[key] = saved[key].clone()
    if param.format is not None and not param.is_reserved:
        unused = is_unused(param)
        for key in param.format.specs.keys() & saved.keys():
            if key in store.allocator.rows and (unused or not store.like_torch):
                saved[key] = saved[key].clone()
            elif unused:
                saved[key] = store.lent.lend(param, key)
    return saved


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
