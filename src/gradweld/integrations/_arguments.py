"""Comparing `TrainingArguments` with a recipe, so that no job is done twice or dropped silently."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.integrations._adapter import Adapter

# For each argument, the argument of a rule that takes its place, and the index within that.
_IN_RULES = {
    "learning_rate": ("lr", None),
    "weight_decay": ("weight_decay", None),
    "adam_beta1": ("betas", 0),
    "adam_beta2": ("betas", 1),
    "adam_epsilon": ("eps", None),
}
# A schedule has reached its peak within so many updates.
_WARMUP = 20_000


def is_default(args: Any, name: str) -> bool:
    """By the class of `args`, since TRL's have other defaults."""
    field = next(field for field in dataclasses.fields(args) if field.name == name)
    return bool(getattr(args, name) == field.default)


def explicit_schedule(args: Any, scheduler: object) -> str | None:
    """The setting by which the user has asked Trainer for a schedule, if there is one."""
    if scheduler is not None:
        return f"the {type(scheduler).__name__} in optimizers="
    if args.warmup_steps:
        return f"warmup_steps={args.warmup_steps}"
    kind = getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)
    if kind != "constant" and not is_default(args, "lr_scheduler_type"):
        return f"lr_scheduler_type={kind!r}"
    return None


def trainer_clips(args: Any, adapter: Adapter) -> bool:
    """Whether Trainer's clip acts. Its default gives way to any clip in the recipe."""
    if not args.max_grad_norm or args.max_grad_norm < 0:
        return False
    if is_default(args, "max_grad_norm") and adapter.limits_gradient():
        return False
    adapter.check_clip(f"max_grad_norm={args.max_grad_norm}")
    return True


def check_schedule(args: Any, scheduler: object, adapter: Adapter) -> None:
    if adapter.schedules("lr") and (setting := explicit_schedule(args, scheduler)):
        raise RecipeError(f"the recipe schedules lr, and so would {setting}. Remove one")
    if adapter.schedules("lr") and args.lr_scheduler_kwargs:
        raise RecipeError("the recipe schedules lr, so lr_scheduler_kwargs would do nothing")


def check_unused(
    args: Any, optimizer: torch.optim.Optimizer, adapter: Adapter | None, source: str
) -> None:
    """Refuses the arguments that the user has set and `source` overrules."""
    if unused := list(_unused(args, optimizer, adapter)):
        values = (getattr(args, name) for name in unused)
        pairs = (f"{n}={getattr(v, 'value', v)!r}" for n, v in zip(unused, values, strict=True))
        raise RecipeError(
            f"{', '.join(pairs)} in the arguments would do nothing, since {source} decides that. "
            "Set the value there, and leave it out of the arguments"
        )


def _unused(args: Any, optimizer: torch.optim.Optimizer, adapter: Adapter | None) -> Iterator[str]:
    for name, (key, index) in _IN_RULES.items():
        if not is_default(args, name):
            # A schedule passes through many values, and only its peak can be meant.
            peaks = (_peak(values, index) for values in _values(args, optimizer, adapter, key))
            if not any(math.isclose(peak, getattr(args, name), rel_tol=1e-4) for peak in peaks):
                yield name
    yield from (name for name in ("optim_args", "optim_target_modules") if getattr(args, name))
    rule = getattr(args.optim, "value", args.optim).removesuffix("_fused").removesuffix("_torch")
    rules = adapter.rules if adapter else {type(optimizer).__name__.lower()}
    if not is_default(args, "optim") and rule not in rules:
        yield "optim"


def _values(
    args: Any, optimizer: torch.optim.Optimizer, adapter: Adapter | None, key: str
) -> Iterator[list[Any]]:
    if adapter is not None:
        yield from adapter.values(key, max(_WARMUP, args.max_steps))
    if adapter is None or not adapter.schedules(key):
        # A scheduler has moved the rate, and has noted what it was.
        keys = ("lr", "initial_lr", "max_lr") if key == "lr" else (key,)
        groups = [*optimizer.param_groups, *[optimizer.defaults] * (adapter is None)]
        yield from ([group.get(each) for each in keys] for group in groups)


def _peak(values: list[Any], index: int | None) -> float:
    if index is not None:
        values = [v[index] for v in values if isinstance(v, tuple | list) and len(v) > index]
    numbers = (float(v) for v in values if isinstance(v, int | float | torch.Tensor))
    return max(numbers, default=math.nan)
