"""Running a schedule of torch.distributed.pipelining as a part of a window."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gradweld.errors import RecipeError
from gradweld.interop import torch_private
from gradweld.interop.distributed import wrappers


def has_loss(schedule: Any) -> bool:
    """Whether this rank runs the schedule's last stage."""
    if not hasattr(schedule, "scale_grads") or torch_private.schedule_loss(schedule) is None:
        raise RecipeError(
            "run_schedule needs a torch.distributed.pipelining schedule with a loss_fn"
        )
    return any(stage.is_last for stage in torch_private.schedule_stages(schedule))


def modules(schedule: Any) -> list[tuple[int, torch.nn.Module]]:
    """This rank's parts of the model, each with its place in the pipeline."""
    return [(stage.stage_index, stage.submod) for stage in torch_private.schedule_stages(schedule)]


@contextmanager
def summing(
    schedule: Any,
    scale: Callable[[torch.Tensor], torch.Tensor],
    reach: Callable[[list[torch.Tensor]], None],
) -> Iterator[None]:
    """Turns the schedule's own gradient scaling off, and sends each loss through `scale`.

    That scaling divides all of `.grad` after each call, the earlier calls' share too. `reach` is
    shown each stage's parameters before its backward passes, which have no loss to start from.
    """
    loss_fn, scale_grads = torch_private.schedule_loss(schedule), schedule.scale_grads
    unseen = {stage.submod for stage in torch_private.schedule_stages(schedule)}

    def show(module: torch.nn.Module, *_: Any) -> None:
        if module in unseen and torch.is_grad_enabled():
            unseen.remove(module)
            reach(wrappers.leaves_of(module))

    # After a forward pass, since FSDP2 makes its leaves in the first.
    handles = [module.register_forward_hook(show) for module in unseen]
    torch_private.set_schedule_loss(schedule, lambda *a, **kwargs: scale(loss_fn(*a, **kwargs)))
    schedule.scale_grads = False
    try:
        yield
    finally:
        torch_private.set_schedule_loss(schedule, loss_fn)
        schedule.scale_grads = scale_grads
        for handle in handles:
            handle.remove()
