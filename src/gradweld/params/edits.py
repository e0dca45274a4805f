"""Following or refusing what other code has done to an optimizer's parameters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.params.groups import Group
from gradweld.params.param import TrainedParam
from gradweld.recipe import parameters


def follow_swaps(
    groups: Sequence[Group], param_groups: Sequence[dict[str, Any]], state: dict[Any, Any]
) -> None:
    """Takes on the tensors that are in `param_groups` now, each with the state of its place.

    Accelerate replaces them when it shards a model.
    """
    if [len(group["params"]) for group in param_groups] != [len(group.params) for group in groups]:
        raise RecipeError(
            "parameters were added to or taken from param_groups. Use add_param_group"
        )
    params = [param for group in groups for param in group.params]
    tensors = [tensor for group in param_groups for tensor in group["params"]]
    owners = {id(param.tensor): param for param in params}
    for param, tensor in zip(params, tensors, strict=True):
        # State goes with the place, so a reordering would give each the state of another.
        if owners.setdefault(id(tensor), param) is not param:
            raise RecipeError(
                f"{owners[id(tensor)].name} has taken the place of {param.name} in "
                "param_groups. Keep their order, or build a new optimizer"
            )
        if getattr(tensor, "shape", None) != param.tensor.shape:
            raise RecipeError(f"{param.name} was replaced in param_groups by one of another shape")
    states = [state.pop(param.tensor, {}) for param in params]
    for param, tensor, entries in zip(params, tensors, states, strict=True):
        param.source.tensor = tensor
        state[tensor] = state.get(tensor) or entries


def refuse_replaced(model: torch.nn.Module, params: Iterable[TrainedParam]) -> None:
    """Raises if a parameter has no gradient because the model now trains another tensor."""
    for param in params:
        tensor = parameters.find(model, param.name)
        if tensor is not None and tensor is not param.tensor and tensor.grad is not None:
            if param.tensor.requires_grad:
                raise RecipeError(
                    f"the model's {param.name} is no longer the tensor that the optimizer holds, "
                    "as after load_state_dict(assign=True). Build the optimizer after that"
                )
