"""What a step knows about the gradients in `.grad`: their weight, and what makes them true.

The formulas here use operators only, and 1 and 0 for true and false. They therefore run on Python's
numbers, on tensors, and on the values of a step program.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gradweld.errors import RecipeError

NO_WEIGHT = (
    "a backward pass has no weight, though earlier ones had. Call opt.add_weight(n) after "
    "opt.scale(total).backward(), or pass all losses to one opt.backward call. In a pipeline, "
    "use opt.run_schedule"
)
_NOT_SCALED = (
    "loss_scale is set, but a backward pass did not go through it. Write opt.backward(loss) or "
    "opt.scale(loss).backward()"
)
# In place of a weight on a device that does not add up to `total=`. No rank then makes an update.
WRONG_TOTAL = -1e200


@dataclass(slots=True)
class GradientScale:
    # The declared weight: this rank's, and then the mean over the replicas. It may be a tensor.
    weight: Any
    # The scale of this window, and what `.grad` is still to be multiplied by.
    loss_scale: float
    factor: float
    # The backward passes went through the loss scale, or there is none.
    scaled: bool
    # A window without a weight would be a mistake.
    needs_weight: bool
    # Some parameter has a gradient.
    arrived: bool = False
    # `.grad` was a mean over this rank's items, which is right only if all have the same weight.
    is_local: bool = False
    # The gradient of a leaf that the optimizer does not train has overflowed.
    overflowed: bool = False

    def check(self) -> None:
        declared = self.weight is not None
        lacks_weight, lacks_scale = slips(self.arrived, declared, self.needs_weight, self.scaled)
        if lacks_weight or lacks_scale:
            raise RecipeError(NO_WEIGHT if lacks_weight else _NOT_SCALED)

    def factors(self, replicas: int) -> tuple[Any, Any, Any]:
        self.check()
        if self.weight is None:
            return factors(self.factor, self.arrived, 0.0, 0.0)
        return factors(self.factor, self.arrived, 1.0, self.weight * replicas)


def slips(arrived: Any, declared: Any, needs_weight: Any, scaled: Any) -> tuple[Any, Any]:
    """Whether the gradients lack a weight that they need, and whether they lack the loss scale."""
    return arrived * needs_weight * (1 - declared), arrived * (1 - scaled)


def factors(factor: Any, arrived: Any, declared: Any, total: Any) -> tuple[Any, Any, Any]:
    """The programs' `SCALE` and `CALL_WEIGHT`, and the weight to report.

    `total` is the weight of all replicas, or 0 if none was declared. A call then weighs 1.
    """
    call_weight = arrived * (total * (total > 0) + (1 - declared))
    return (call_weight * 0 + factor) * (call_weight > 0), call_weight, total
