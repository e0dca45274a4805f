"""The one factor on the gradient, in which the window's weight, loss scale and replicas meet."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gradweld.errors import RecipeError


@dataclass(slots=True)
class GradientScale:
    """What is known about the units of the gradients in `.grad`."""

    # The declared weight, as a mean over the replicas. It may be a tensor on a device.
    weight: Any
    loss_scale: float
    # The backward passes went through the loss scale, or there is none.
    scaled: bool
    # A window without a weight would be a mistake.
    needs_weight: bool
    # Some parameter has a gradient.
    arrived: bool = False
    # `unscale()` has applied the factor already.
    is_true: bool = False
    # The `Passes` of another optimizer, if the gradients are in its units.
    lender: Any = None

    def factors(self, average: bool, replicas: int) -> tuple[Any, Any, Any]:
        """The programs' `SCALE` and `CALL_WEIGHT`, and the weight to report, or NaN for none."""
        weight = self.weight
        if self.arrived:
            if weight is None and self.needs_weight:
                raise RecipeError(
                    "this window has gradients but no weight, as it must in a pipeline or once "
                    "add_weight has been used. Call opt.add_weight(n) after the backward pass"
                )
            if not self.scaled:
                raise RecipeError(
                    "loss_scale is set, but a backward pass did not go through it. Write "
                    "opt.backward(loss) or opt.scale(loss).backward()"
                )
        mean, total = (1.0, math.nan) if weight is None else (weight, weight * replicas)
        call_weight = self.arrived * (1.0 if weight is None else total)
        # The wrapper has averaged over the replicas, so the mean weight is the right divisor.
        divisor = 1.0 if self.is_true else self.loss_scale * (mean if average else 1 / replicas)
        if isinstance(call_weight, float):
            return 1 / divisor if call_weight else 0.0, call_weight, total
        return ((call_weight > 0).double() / divisor).nan_to_num_(0.0), call_weight, total

    def divisor(self, average: bool, replicas: int) -> tuple[float, bool]:
        """That of `factors` without the mean weight, and whether it has that weight too."""
        if self.is_true:
            return 1.0, False
        return (self.loss_scale, True) if average else (self.loss_scale * (1 / replicas), False)
