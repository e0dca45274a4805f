"""Comparing `TrainingArguments` with a recipe, so that no job is done twice or dropped silently."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any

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


def host_clips(args: Any, adapter: Adapter) -> bool:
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


def warn_of_ignored(args: Any, adapter: Adapter) -> None:
    if ignored := [f"{name}={getattr(args, name)!r}" for name in _ignored(args, adapter)]:
        warnings.warn(
            f"Trainer ignores {', '.join(ignored)} in its arguments, since the recipe or the "
            "optimizer that it was given has other values. Set them there",
            stacklevel=4,
        )


def _ignored(args: Any, adapter: Adapter) -> Iterator[str]:
    for name, (key, index) in _IN_RULES.items():
        if not is_default(args, name):
            values = (v if index is None else v[index] for v in adapter.values(key, _WARMUP))
            numbers = (value for value in values if isinstance(value, int | float))
            if not any(math.isclose(number, getattr(args, name)) for number in numbers):
                yield name
    if not is_default(args, "optim_args"):
        yield "optim_args"
    if not getattr(args.optim, "value", args.optim).startswith("adamw_torch"):
        yield "optim"
