"""`Optimizer.unscale`: taking the loss scale off `.grad`, and weighing unwrapped ranks."""

from __future__ import annotations

import torch

from gradweld.engine.gradients import collect, sweeps
from gradweld.engine.gradients.weights import nonzero
from gradweld.engine.gradients.window import UNSCALE
from gradweld.engine.step import Engine
from gradweld.errors import RecipeError


def unscale(engine: Engine) -> None:
    table, window, peers = engine.table, engine.window, engine.peers
    if table.settings.always_in_backward or engine.begun is not None:
        raise RecipeError(
            "update_in_backward=True leaves no gradient for unscale(). Turn that off, or put the "
            "edit in the recipe as a gradient transform"
        )
    if window.is_unscaled():
        return
    try:
        engine.refresh(advance=False)
        found = engine.gradient_scale(UNSCALE)
        found.arrived = any(gradient is not None for gradient in window.gradients())
        _check_unscale(engine)
        found.check()
    except BaseException as error:
        peers.withdraw(error)
        raise
    mean = found.weight if engine.team.topology.alone else peers.mean(b"unscale", found.weight)
    if (sums := window.sums) is not None:
        if sums.others.origin.is_local or window.is_unreduced:
            if window.weight is not None and table.settings.average:
                sums.divide_by(nonzero(mean))
            if table.settings.loss_scale is not None and table.settings.guarded:
                sums.others.drop_if_overflowed(peers.anywhere)
        window.is_partial = window.is_unreduced = sums.others.origin.is_local = False
    if found.factor != 1:
        sweeps.separate(table.tensors)
        sweeps.multiply(table.tensors, found.factor)
    if sums is not None and table.settings.loss_scale is not None and table.settings.guarded:
        window.overflows = collect.overflows(window.gradients())
    if engine.team.pipeline.ties:
        collect.share_ties(table, engine.team)
    if found.arrived or sums is not None or engine.team.pipeline.ties:
        window.advance(UNSCALE)


def _check_unscale(engine: Engine) -> None:
    table = engine.table
    if engine.window.carried_scale != 1:
        for param in table.params:
            if getattr(param.tensor.grad, "dtype", None) is torch.float16:
                raise RecipeError(
                    f"the gradient of {param.name} is fp16, in which unscale() would lose small "
                    "values. Keep the weights in fp32 or bf16, or put the edit in the recipe"
                )
    if engine.team.topology.wrappers.holds_unreduced():
        raise RecipeError(
            "unscale() needs the whole batch's gradient, but FSDP2 still holds a part. Run the "
            "last micro-batch outside no_sync()"
        )
