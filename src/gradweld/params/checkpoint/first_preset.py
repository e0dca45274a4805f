"""Migrates a run that `presets.transformer` saved in format 1 to today's `presets.pretrain`.

That version kept less state, cut fewer weights, and gave some parameters the other of its rules.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from gradweld.compiler.plan import codecs
from gradweld.params.checkpoint.format import Entry, Saved
from gradweld.params.checkpoint.origin import GroupOrigin
from gradweld.params.groups import Group
from gradweld.params.param import ParamFormat, TrainedParam
from gradweld.params.state import StateStore
from gradweld.params.table import RULE

_PRESET = "pretrain"
_MOMENTUM, _FIRST, _SECOND = "momentum_buffer", "exp_avg", "exp_avg_sq"
_ROWS = "row_mean_square"


def migrated(
    store: StateStore, saved: Saved, matched: dict[TrainedParam, Entry]
) -> dict[TrainedParam, Entry]:
    if saved.run is not None or not any(map(_is_its_muon, saved.groups)):
        return matched
    table = store.table
    result, groups = dict(matched), dict[tuple[int, int], Mapping[str, Any]]()
    for param, entry in matched.items():
        ours, preset = table.groups[param.group], table.recipe.presets
        was = entry.group.get(RULE, {}).get("name")
        if ours.position not in preset or preset[ours.position].name != _PRESET:
            continue
        if was not in ("muon", "adamw"):
            continue
        is_muon = ours.definition.__name__ == "muon"
        if (key := (param.group, id(entry.group))) not in groups:
            groups[key] = _group(ours, entry.group, is_alike=is_muon == (was == "muon"))
            saved.add_origin(groups[key], GroupOrigin({}, {}, _PRESET))
        state = dict(entry.state or {})
        if is_muon:
            _for_muon(state, store.allocator.format_of(param, param.signature))
        else:
            _for_adam(state, entry.group)
        kind = entry.kind._replace(view=None)
        result[param] = Entry(entry.name, groups[key], entry.state and state, kind, is_retuned=True)
    return result


def _is_its_muon(group: Mapping[str, Any]) -> bool:
    declared = group.get(RULE, {}).get("declared", {})
    return bool(declared.get("cautious_decay") and declared.get("coefficients") == "polar_express")


def _group(ours: Group, theirs: Mapping[str, Any], is_alike: bool) -> Mapping[str, Any]:
    """Another rule's rate and values would mean something else."""
    if not is_alike:
        return {"params": theirs["params"], RULE: {"name": ours.definition.__name__}}
    return {**theirs, RULE: {**theirs[RULE], "name": ours.definition.__name__}}


def _for_muon(state: dict[str, Any], format: ParamFormat) -> None:
    if _ROWS in state and state[_ROWS].shape != format.specs[_ROWS].placement.shape:
        # The weight is cut into other matrices now. Only the rows' relative sizes count, so
        # starting their averages anew makes no larger step.
        del state[_ROWS]
    _rename(state, _FIRST, _MOMENTUM)
    _rename(state, _SECOND, None)


def _for_adam(state: dict[str, Any], group: Mapping[str, Any]) -> None:
    _rename(state, _ROWS, None)
    if (momentum := state.get(_MOMENTUM)) is None:
        return
    if momentum.dtype is torch.int8:
        # Codes give no second moment, and without one Adam must start afresh.
        _rename(state, _MOMENTUM, None)
        state["step"] = 0
        return
    _rename(state, _MOMENTUM, _FIRST)
    # An average of noise with the decay b has (1 - b) / (1 + b) of its variance.
    decay = min(float(group["momentum"]), 0.99)
    state[_SECOND] = momentum.square() * ((1 + decay) / (1 - decay))


def _rename(state: dict[str, Any], old: str, new: str | None) -> None:
    """With int8's scales. Without a new key it is dropped."""
    for keyed in str, codecs.scale_key:
        if (value := state.pop(keyed(old), None)) is not None and new is not None:
            state[keyed(new)] = value
