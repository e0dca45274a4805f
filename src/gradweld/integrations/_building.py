"""Building Trainer's optimizer: from `recipe=`, or in place of the torch optimizer that it made."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradweld import optim
from gradweld.compiler.plan import codecs
from gradweld.config import from_config
from gradweld.config.presets import NeedsModel
from gradweld.errors import RecipeError
from gradweld.optimizer import Optimizer
from gradweld.recipe.parameters import ModelGroups
from gradweld.recipe.resolve import Entry, Recipe, RecipeLike
from gradweld.recipe.transform import Definition, Stage, Transform
from gradweld.transforms.gradient import clip_norm
from gradweld.transforms.rules import adamw

Config = Mapping[str, Any] | Sequence[Any] | str
RecipeSource = RecipeLike | Config | Callable[..., RecipeLike | Config]


def is_function(source: RecipeSource) -> bool:
    return callable(source) and not isinstance(source, Entry | Definition)


def checked(source: RecipeSource) -> Any:
    """A list of entries, or a function that gives one once the model and the length are known."""
    try:
        return source if is_function(source) else entries(source)
    except NeedsModel:
        return lambda model, steps: source


def entries(source: Any, **known: Any) -> list[Entry]:
    """A recipe or its config form, checked as far as it can be without the model."""
    if isinstance(source, torch.optim.Optimizer):
        raise RecipeError("recipe= takes a recipe. Pass an optimizer as optimizers=(opt, None)")
    listed = list(_flat(source if _has_entries(source) else from_config(source, **known)))
    Recipe(listed if has_rule(listed) else _around(listed, [adamw()]))
    return listed


def _flat(source: Any) -> Iterator[Any]:
    for each in source if isinstance(source, list | tuple) else [source]:
        yield from _flat(each) if isinstance(each, list | tuple) else [each]


def _stage(entry: Entry) -> Stage | None:
    return entry.definition.stage if isinstance(entry, Transform) else None


def has_rule(recipe: Sequence[Entry]) -> bool:
    return Stage.RULE in map(_stage, recipe)


def _around(recipe: Sequence[Entry], middle: Sequence[Entry]) -> list[Entry]:
    """Puts a rule where it belongs in a recipe without one."""
    late = (i for i, e in enumerate(recipe) if (s := _stage(e)) is not None and s > Stage.RULE)
    place = next(late, len(recipe))
    return [*recipe[:place], *middle, *recipe[place:]]


def _has_entries(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return any(map(_has_entries, source))
    return isinstance(source, Entry | Definition)


def call(function: Any, model: nn.Module, steps: int) -> list[Entry]:
    """The presets take `steps` as a keyword, and other functions may give it any name."""
    parameter = inspect.signature(function).parameters.get("steps")
    by_name = parameter is not None and parameter.kind is not parameter.POSITIONAL_ONLY
    source = function(model, steps=steps) if by_name else function(model, steps)
    return entries(source, model=model, steps=steps)


class ClipLimit:
    """The limit of a fused clip, as a schedule. Trainer lifts it where it must clip by itself."""

    def __init__(self) -> None:
        self.value = math.inf

    def __call__(self, updates: int) -> float:
        return self.value

    def __repr__(self) -> str:
        return "max_grad_norm"


def in_place_of(
    stock: torch.optim.Optimizer,
    model: nn.Module,
    joining: Sequence[Entry],
    clips: bool,
    options: Mapping[str, Any],
) -> tuple[Optimizer | None, ClipLimit | None]:
    """gradweld's form of a new torch optimizer, if it has one, and the limit of its fused clip.

    `joining` is a recipe without a rule. The groups stay as they are, so the stock Trainer's
    checkpoints and callbacks fit.
    """
    name = type(stock).__name__
    if type(stock) is not getattr(torch.optim, name, None) or name not in optim.__all__:
        return None, None
    kind, groups = getattr(optim, name), [dict(group) for group in stock.param_groups]
    # Trainer's clip comes before a recipe's gradient transforms, and after a monitor.
    early = (e for e in joining if isinstance(e, Transform) and _stage(e) is Stage.GRADIENT)
    fuses = clips and (name == "AdamW" or joining) and all(e.definition.records for e in early)
    # Only a drop-in ignores a group's `lr_scale`, as torch does.
    if (fuses or joining) and not any("lr_scale" in group for group in groups):
        values = {key: v for key, v in stock.defaults.items() if key in kind._rule.arguments}
        limit = ClipLimit() if fuses else None
        recipe = _around(joining, [*([clip_norm(limit)] if limit else []), kind._rule(**values)])
        return Optimizer(
            ModelGroups(model, groups) if joining else groups, recipe, **options
        ), limit
    if joining:
        return None, None
    known = inspect.signature(kind).parameters
    values = {key: value for key, value in stock.defaults.items() if key in known}
    return kind(groups, **values, **options), None


def has_narrow_weights(model: nn.Module) -> bool:
    return any(p.requires_grad and p.dtype in codecs.NARROW for p in model.parameters())


def has_wide_moments(checkpoint: str | None) -> bool:
    """Whether one of Trainer's checkpoints has moments, and none of 16 bits. It reads no values."""
    types: dict[str, torch.dtype] = {}
    for path in Path(checkpoint).glob("optimizer*") if checkpoint else ():
        if path.name in ("optimizer.pt", "optimizer.bin"):
            states = torch.load(path, "meta", weights_only=True, mmap=True)["state"].items()
            own = ((n, state) for n, state in states if isinstance(state, Mapping))
            pairs = ((f"{n}.{key}", v) for n, state in own for key, v in state.items())
            types |= {name: v.dtype for name, v in pairs if isinstance(v, torch.Tensor)}
        elif (path / ".metadata").exists():
            reader = import_module("torch.distributed.checkpoint").FileSystemReader(path)
            listed = reader.read_metadata().state_dict_metadata.items()
            types |= {name: v.properties.dtype for name, v in listed if hasattr(v, "properties")}
    rests = tuple(key for key, _ in codecs.RESTS.values())
    moments = {dtype for name, dtype in types.items() if not name.endswith(rests)}
    return bool(moments) and moments.isdisjoint(codecs.NARROW)
