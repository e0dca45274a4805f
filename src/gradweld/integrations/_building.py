"""Building Trainer's optimizer: from `recipe=`, or in place of the torch optimizer that it made."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gradweld import optim
from gradweld.config import from_config
from gradweld.errors import RecipeError
from gradweld.optimizer import Optimizer
from gradweld.recipe.resolve import Entry, Recipe, RecipeLike
from gradweld.recipe.transform import Definition
from gradweld.transforms.gradient import clip_norm
from gradweld.transforms.rules import adamw

Config = Mapping[str, Any] | Sequence[Any] | str
RecipeSource = RecipeLike | Config | Callable[..., RecipeLike | Config]


def is_function(source: RecipeSource) -> bool:
    return callable(source) and not isinstance(source, Entry | Definition)


def entries(source: Any) -> list[Entry]:
    """A recipe or its config form, checked as far as it can be without the model."""
    if isinstance(source, torch.optim.Optimizer):
        raise RecipeError("recipe= takes a recipe. Pass an optimizer as optimizers=(opt, None)")
    return Recipe(source if _has_entries(source) else from_config(source)).entries


def _has_entries(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return any(map(_has_entries, source))
    return isinstance(source, Entry | Definition)


def call(function: Any, model: nn.Module, steps: int) -> list[Entry]:
    """The presets take `steps` as a keyword, and other functions may give it any name."""
    parameter = inspect.signature(function).parameters.get("steps")
    by_name = parameter is not None and parameter.kind is not parameter.POSITIONAL_ONLY
    return entries(function(model, steps=steps) if by_name else function(model, steps))


class ClipLimit:
    """The limit of a fused clip, as a schedule. Trainer lifts it where it must clip by itself."""

    def __init__(self) -> None:
        self.value = math.inf

    def __call__(self, updates: int) -> float:
        return self.value

    def __repr__(self) -> str:
        return "max_grad_norm"


def in_place_of(
    stock: torch.optim.Optimizer, clips: bool, options: Mapping[str, Any]
) -> tuple[Optimizer | None, ClipLimit | None]:
    """gradweld's form of a new torch optimizer, if it has one, and the limit of its fused clip.

    The groups stay as they are, so the stock Trainer's checkpoints and callbacks fit.
    """
    name = type(stock).__name__
    if type(stock) is not getattr(torch.optim, name, None) or name not in optim.__all__:
        return None, None
    kind, groups = getattr(optim, name), [dict(group) for group in stock.param_groups]
    # Only a drop-in ignores a group's `lr_scale`, as torch does.
    if name == "AdamW" and clips and not any("lr_scale" in group for group in groups):
        values = {key: value for key, value in stock.defaults.items() if key in adamw.arguments}
        limit = ClipLimit()
        return Optimizer(groups, [clip_norm(limit), adamw(**values)], **options), limit
    known = inspect.signature(kind).parameters
    values = {key: value for key, value in stock.defaults.items() if key in known}
    return kind(groups, **values, **options), None
