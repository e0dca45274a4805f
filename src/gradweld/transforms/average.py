"""Averages of the weights, for evaluation and export."""

from typing import Any, Literal

from gradweld import ops
from gradweld.ir.node import SCALAR
from gradweld.ir.program import State
from gradweld.recipe.arguments import Fraction
from gradweld.recipe.stages import Average, defines
from gradweld.trace.frame import StateView
from gradweld.trace.value import Value


@defines(Average, "ema", State("ema_step", SCALAR), State("ema_mass", SCALAR))
def ema(
    before: Value,
    p: Value,
    s: StateView,
    decay: Fraction,
    start: Literal["weights", "zero"] = "weights",
    debias: bool = False,
) -> None:
    """An exponential moving average of the weights: e <- decay * e + (1 - decay) * p.

    It starts as a copy of the weights just before the first applied update, or at zero.
    `debias=True` makes it a weighted mean of the updated weights alone, so the start has no share.
    Buffers and frozen parameters are not averaged: `averaged()` uses the live ones.
    """
    s.ema_step += 1
    if debias:
        s.ema_mass = ops.lerp(s.ema_mass, 1, 1 - decay)
    elif start == "weights":
        s.ema = ops.where(s.ema_step == 1, before, s.ema)
    s.ema = ops.lerp(s.ema, p, 1 - decay)


@ema.evaluated_as
def _(p: Value, s: StateView, debias: bool, **_: Any) -> Value:
    if debias:
        return ops.where(s.ema_mass > 0, s.ema / s.ema_mass, p)
    return ops.where(s.ema_step > 0, s.ema, p)
