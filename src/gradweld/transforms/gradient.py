"""Transforms of the gradient, which come before the rule."""

from typing import Literal

from gradweld import ops
from gradweld.compiler.trace.frame import StateView
from gradweld.compiler.trace.value import Value
from gradweld.recipe.arguments import Finite, Fraction, Limit, NonNegative, Positive
from gradweld.recipe.selectors import matrices
from gradweld.recipe.stages import gradient
from gradweld.recipe.state import State


@gradient
def scale_grad(g: Value, p: Value, s: StateView, factor: Finite) -> Value:
    """Scales the gradient: g <- factor * g.

    A factor of 0 is not a freeze, as decay and momentum go on: see `freeze`. Under Adam a factor
    cancels, so it is not a learning rate either: see `override(lr_scale=...)`.
    """
    return g * factor


@gradient
def clip_norm(
    g: Value, p: Value, s: StateView, max_norm: Limit, per: Literal["global", "tensor"] = "global"
) -> Value:
    """Limits the gradient's norm to `max_norm`, as `torch.nn.utils.clip_grad_norm_` does.

    g <- g * min(1, max_norm / (norm + 1e-6)). The "global" norm spans the parameters that this
    transform selects, on all ranks. With `per="tensor"`, each parameter is clipped on its own.
    """
    return g * ops.minimum(max_norm / (ops.norm(g, over=per) + 1e-6), 1)


@gradient
def clip_value(g: Value, p: Value, s: StateView, bound: Limit) -> Value:
    """Clamps each element of the gradient to [-bound, bound], as torch's `clip_grad_value_`."""
    return ops.clamp(g, -bound, bound)


@gradient
def adaptive_clip(
    g: Value, p: Value, s: StateView, ratio: Positive, eps: NonNegative = 1e-3, dim: int = 0
) -> Value:
    """Limits each unit's gradient norm to ratio * max(its weight norm, eps) (Brock et al., 2021).

    A unit is one index along `dim`; a vector is one unit.
    """
    limit = ratio * ops.maximum(ops.norm(p, "unit", dim), eps)
    norm = ops.norm(g, "unit", dim)
    return g * ops.where(norm > limit, limit / norm, 1)


@gradient(on=matrices)
def centralize(g: Value, p: Value, s: StateView, dim: int = 0) -> Value:
    """Gradient centralization (Yong et al., 2020): g <- g - mean(g) within each unit.

    A unit is one index along `dim`, such as a row of a linear layer's weight.
    """
    return g - ops.mean(g, "unit", dim)


@gradient
def l2(g: Value, p: Value, s: StateView, coefficient: NonNegative) -> Value:
    """g <- g + coefficient * p: an L2 term of the loss, which later transforms see and clip."""
    return g + coefficient * p


@gradient(state={"mean": State(), "mass": State(())})
def gradient_ema(g: Value, p: Value, s: StateView, decay: Fraction, debias: bool = False) -> Value:
    """Replaces the gradient by its moving average: e <- decay * e + (1 - decay) * g, from 0.

    `debias=True` makes it a weighted mean of the gradients alone, so that the start has no share.
    """
    # Only so far that the difference of two gradients is finite.
    s.mean = ops.lerp(ops.bounded(g, 2.0**126), s.mean, decay)
    if not debias:
        return s.mean
    # Not from `s.step`, which misses the calls that a later `accumulate` holds.
    s.mass = ops.lerp(1, s.mass, decay)
    return s.mean * ops.where(s.mass > 0, 1 / s.mass, 0)
