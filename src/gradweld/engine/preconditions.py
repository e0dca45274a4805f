"""Checking, before the first update, what the recipe's rules require of the weights."""

from __future__ import annotations

import pkgutil

import torch

from gradweld.params.table import ParamTable
from gradweld.recipe.transform import Precondition


def check(table: ParamTable) -> None:
    """It sends nothing. Each rank judges what it holds, and a refusal ends the step on all."""
    wanted: list[Precondition] = []
    for rule in table.recipe.rules.values():
        if rule.precondition is not None and rule.precondition not in wanted:
            wanted.append(rule.precondition)
    for precondition in wanted:
        tensors = {name: each.tensor for each in table.parameters for name in each.all_names}
        updated = {
            name
            for group, values in zip(table.groups, table.param_groups, strict=True)
            if table.recipe.rules[group.position].precondition == precondition
            # Whoever scales a group's rate has made their own choice for it.
            if values.get("lr_scale", 1) == 1
            for param in group.params
            if param.tensor.requires_grad
            for name in param.source.all_names
        }
        with torch.no_grad():
            pkgutil.resolve_name(precondition.function)(tensors, updated, **precondition.arguments)
