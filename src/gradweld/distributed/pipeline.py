"""Running a schedule of torch.distributed.pipelining as a part of a window."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradweld.errors import RecipeError


def has_loss(schedule: Any) -> bool:
    """Whether this rank runs the schedule's last stage."""
    if getattr(schedule, "_loss_fn", None) is None or not hasattr(schedule, "scale_grads"):
        raise RecipeError(
            "run_schedule needs a torch.distributed.pipelining schedule with a loss_fn"
        )
    stages = schedule._stages if hasattr(schedule, "_stages") else [schedule._stage]
    return any(stage.is_last for stage in stages)


@contextmanager
def summing(schedule: Any, scale: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Turns the schedule's own gradient scaling off, and sends each loss through `scale`.

    That scaling divides all of `.grad` after each call, the earlier calls' share too.
    """
    loss_fn, scale_grads = schedule._loss_fn, schedule.scale_grads
    schedule._loss_fn = lambda *args, **kwargs: scale(loss_fn(*args, **kwargs))
    schedule.scale_grads = False
    try:
        yield
    finally:
        schedule._loss_fn, schedule.scale_grads = loss_fn, scale_grads
