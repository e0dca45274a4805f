"""Transforms of the gradient, which come before the rule."""

from typing import Literal

from gradweld import ops
from gradweld.recipe.arguments import Finite, Limit
from gradweld.recipe.stages import gradient
from gradweld.trace.frame import StateView
from gradweld.trace.value import Value


@gradient
def scale_grad(g: Value, p: Value, s: StateView, factor: Finite) -> Value:
    """g <- factor * g.

    A factor of 0 is not a freeze, as decay and momentum go on: see `freeze`. Under Adam a factor
    cancels, so it is not a learning rate either: see `override(lr_scale=...)`.
    """
    return g * factor


@gradient
def clip_norm(
    g: Value, p: Value, s: StateView, max_norm: Limit, per: Literal["global", "tensor"] = "global"
) -> Value:
    """g <- g * min(1, max_norm / (norm + 1e-6)), as in `torch.nn.utils.clip_grad_norm_`.

    The "global" norm spans the parameters that this transform selects, on all ranks.
    """
    return g * ops.minimum(max_norm / (ops.norm(g, over=per) + 1e-6), 1)


@gradient
def clip_value(g: Value, p: Value, s: StateView, bound: Limit) -> Value:
    """Clamps each element of the gradient to [-bound, bound]."""
    return ops.clamp(g, -bound, bound)
