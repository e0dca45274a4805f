"""Checking, before the first update, what the recipe's rules require of the weights."""

from __future__ import annotations

import pkgutil

import torch

from gradweld.params.table import ParamTable
from gradweld.recipe.transform import Precondition


def check(table: ParamTable) -> None:
    """It sends nothing. Each rank judges what it holds, and a refusal ends the step on all."""
    required = {i: p.precondition for i, p in table.recipe.presets.items() if p.precondition}
    wanted: list[Precondition] = []
    for each in required.values():
        wanted += [each] * (each not in wanted)
    for precondition in wanted:
        tensors = {name: p.tensor for p in table.parameters for name in p.all_names}
        updated = {
            name
            for group, values in zip(table.groups, table.param_groups, strict=True)
            if required.get(group.position) == precondition
            # Whoever scales a group's rate has made their own choice for it.
            if values.get("lr_scale", 1) == 1
            for param in group.params
            if param.tensor.requires_grad
            for name in param.source.all_names
        }
        with torch.no_grad():
            pkgutil.resolve_name(precondition.function)(tensors, updated, **precondition.arguments)
